// The box that sends a prompt through the gateway and streams its answer.

import { byId, html, show } from "./dom.js";
import { duration, link } from "./parts.js";

const HEADERS = ["x-pdrouter-placement", "x-pdrouter-prefill", "x-pdrouter-decode", "x-request-id"];
const DRAW_MS = 100; // Laying the answer out anew for each token would freeze the page.

export class PromptBox {
  #running = null;
  #keys;
  #viewsAsTenant = false;
  #undrawn = "";

  constructor(keys) {
    this.#keys = keys;
    byId("try").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#running) this.#send();
    });
    byId("send").addEventListener("click", (event) => {
      if (!this.#running) return;
      event.preventDefault(); // Stopping must not depend on the form being valid.
      this.#running.abort();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
    });
  }

  offer({ models, viewer }) {
    this.#viewsAsTenant = viewer !== null;
    const chosen = byId("model").value;
    show(byId("model"), models.map((model) => html("option", { value: model }, model)));
    if (models.includes(chosen) && byId("model").value !== chosen) byId("model").value = chosen;
  }

  async #send() {
    this.#running = new AbortController();
    byId("send").textContent = "Stop";
    show(byId("placement"));
    byId("answer").textContent = "";
    byId("answer").hidden = true;
    report("note", "Waiting for the first token…");
    const drawing = setInterval(() => this.#drawAnswer(), DRAW_MS);
    try {
      report("note", await this.#stream());
    } catch (error) {
      if (this.#running.signal.aborted) report("note", "Stopped.");
      else report("bad", error instanceof TypeError ? "The connection to the gateway failed." : error.message);
    } finally {
      clearInterval(drawing);
      this.#drawAnswer();
      this.#running = null;
      byId("send").textContent = "Send";
    }
  }

  // The admin key runs no prompt, and a gateway with no API keys would pass it on to a worker.
  get #authorization() {
    const own = byId("prompt-key").value.trim();
    return own ? { authorization: `Bearer ${own}` } : this.#viewsAsTenant ? this.#keys.headers : {};
  }

  #askForKey() {
    const wasSent = "authorization" in this.#authorization;
    byId("prompt-key-row").hidden = false;
    byId("prompt-key").focus();
    if (wasSent) return "That API key was refused.";
    const viewsAsAdmin = "authorization" in this.#keys.headers;
    return `${viewsAsAdmin ? "The admin key shows the fleet, but runs no prompt. " : ""}Enter an API key, and send again.`;
  }

  #drawAnswer() {
    if (!this.#undrawn) return;
    const answer = byId("answer");
    const atEnd = answer.scrollHeight - answer.scrollTop - answer.clientHeight < 8;
    answer.hidden = false;
    answer.append(this.#undrawn);
    this.#undrawn = "";
    if (atEnd) answer.scrollTop = answer.scrollHeight;
  }

  async #stream() {
    const sent = performance.now();
    const response = await fetch("v1/chat/completions", {
      method: "POST",
      headers: { "content-type": "application/json", ...this.#authorization },
      body: JSON.stringify({
        model: byId("model").value || undefined,
        messages: [{ role: "user", content: byId("prompt").value }],
        max_tokens: byId("max-tokens").valueAsNumber,
        stream: true,
      }),
      signal: this.#running.signal,
    });
    showPlacement(response.headers);
    if (response.status === 401) throw new Error(this.#askForKey());
    if (!response.ok) throw new Error(await refusal(response));
    let first = null;
    for await (const data of events(response.body)) {
      const elapsed = performance.now() - sent;
      if (data === "[DONE]") return `First token in ${duration(first)}, done in ${duration(elapsed)}.`;
      const text = textOf(JSON.parse(data));
      if (!text) continue;
      if (first === null) report("note", "Answering…");
      first ??= elapsed;
      this.#undrawn += text;
    }
    throw new Error("The answer was cut off.");
  }
}

function report(kind, text) {
  byId("result").className = kind;
  byId("result").textContent = text;
}

function showPlacement(headers) {
  const present = HEADERS.filter((name) => headers.has(name));
  // Worker names are percent-encoded in headers.
  const value = (name) => (name === "x-request-id" ? link({ request: headers.get(name) }, headers.get(name)) : decodeURIComponent(headers.get(name)));
  const row = (name) => [html("dt", {}, name), html("dd", {}, value(name))];
  show(byId("placement"), present.map(row));
}

function textOf({ error, choices }) {
  if (error) throw new Error(error.message);
  const delta = choices?.[0]?.delta ?? {};
  return delta.content || delta.reasoning || delta.reasoning_content;
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  return `${response.status}: ${body?.error?.message ?? body?.message ?? response.statusText}`;
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (partial + read.value).split("\n");
    partial = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice("data:".length).trim();
  }
}
