"""Runs Helm on the chart, and reads what it renders."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".venv-cluster/bin"
CHART = ROOT / "deploy/helm/pdrouter"
EXAMPLE_FOLDER = ROOT / "deploy/helm/examples"
EXAMPLES = sorted(path.stem for path in EXAMPLE_FOLDER.glob("*.yaml"))
RELEASE = "llm"


class HelmError(Exception):
    pass


def helm(*args, example=None, values=None, kubeconfig=os.devnull):
    """`example` is an example's name, or the path of a values file."""
    path = EXAMPLE_FOLDER / f"{example}.yaml" if isinstance(example, str) else example
    files = ["--values", path] if path else []
    done = subprocess.run(
        [TOOLS / "helm", *args, *files, "--values", "-", "--kubeconfig", kubeconfig],
        input=json.dumps(values or {}),
        capture_output=True,
        text=True,
        timeout=120,
    )
    if done.returncode:
        raise HelmError(done.stdout + done.stderr)
    return done.stdout


def render(example=None, values=None, *args):
    """The chart's objects, by kind and name."""
    text = helm("template", RELEASE, CHART, *args, example=example, values=values)
    objects = filter(None, yaml.safe_load_all(text))
    return {(it["kind"], it["metadata"]["name"].removeprefix(f"{RELEASE}-")): it for it in objects}


def pod_templates(objects):
    deployments = {name: it for (kind, name), it in objects.items() if kind == "Deployment"}
    return {name: it["spec"]["template"] for name, it in deployments.items()}


def launch(container, pod_ip, read_secret=lambda name, key: f"{name}/{key}"):
    """A container's arguments and environment, with $(NAME) expanded as the kubelet would."""
    env = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), text)

    for variable in container.get("env", ()):
        source = variable.get("valueFrom", {})
        if "secretKeyRef" in source:
            env[variable["name"]] = read_secret(**source["secretKeyRef"])
        elif source:
            env[variable["name"]] = {"status.podIP": pod_ip}[source["fieldRef"]["fieldPath"]]
        else:
            env[variable["name"]] = expand(variable["value"])
    return [expand(word) for word in container["args"]], env


def mount(spec, read, folder):
    """Writes a pod's ConfigMaps and Secrets into `folder`. Gives what turns its paths to there."""
    files, volumes = {}, {volume["name"]: volume for volume in spec["volumes"]}
    paths = []
    for place in spec["containers"][0]["volumeMounts"]:
        volume = volumes[place["name"]]
        if "configMap" in volume:
            files |= read("ConfigMap", volume["configMap"]["name"])
        elif "secret" in volume:
            entries = read("Secret", volume["secret"]["secretName"]).items()
            files |= {name: base64.b64decode(text).decode() for name, text in entries}
        else:
            continue
        paths.append(place["mountPath"])

    def local(text):
        for path in paths:
            text = text.replace(f"{path}/", f"{folder}/")
        return text

    for name, text in files.items():
        (folder / name).write_text(local(text))
    return local


def mount_gateway(objects, folder):
    """The rendered gateway's arguments and environment, with its files in `folder`."""

    def read(kind, name):
        return objects[kind, name.removeprefix(f"{RELEASE}-")]["data"]

    spec = pod_templates(objects)["gateway"]["spec"]
    args, env = launch(spec["containers"][0], "")
    return list(map(mount(spec, read, folder), args)), env
