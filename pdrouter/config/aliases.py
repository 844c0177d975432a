"""Model aliases as they are written, and their checks."""

import fnmatch
import re

from pdrouter.config.settings import Alias, AliasModel, BadSetting

MAX_ALIASES = 256
MAX_ALIAS_MODELS = 16


def pattern_of(*names: str) -> re.Pattern[str]:
    """Only `*` is special in a model's name."""
    return re.compile("|".join(fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", n)) for n in names))


def models_of(alias: Alias) -> list[AliasModel]:
    return [AliasModel(item, 1.0) if isinstance(item, str) else item for item in alias.models]


def check_aliases(aliases: list[Alias]) -> None:
    """Raises BadSetting."""
    if len(aliases) > MAX_ALIASES:
        raise BadSetting(("aliases",), f"there may be {MAX_ALIASES} aliases. Use a pattern")
    # One that lists its own name stands in front of a real model.
    unreal = {it.name for it in aliases if it.name not in {model.name for model in models_of(it)}}
    seen = set()
    for index, alias in enumerate(aliases):
        if alias.name in seen:
            raise BadSetting(("aliases", index, "name"), f"two aliases are named {alias.name!r}")
        seen.add(alias.name)
        if problem := _problem_in(alias, unreal):
            raise BadSetting(("aliases", index, "models"), problem)


def _problem_in(alias: Alias, aliases: set[str]) -> str | None:
    models = models_of(alias)
    names = [model.name for model in models]
    if not 1 <= len(models) <= MAX_ALIAS_MODELS:
        return f"list 1 to {MAX_ALIAS_MODELS} models"
    if len(set(map(type, alias.models))) > 1:  # Beside a canary's 5, a silent 1 would be the least.
        return "give every model a weight, or none"
    if not any(model.weight for model in models):
        return "give some model a weight above 0"
    for name in names:
        if names.count(name) > 1:
            return f"{name!r} is listed twice"
        if "*" in name or name in aliases:
            return f"{name!r} is a pattern or an alias. Name a model that workers serve"
    return None
