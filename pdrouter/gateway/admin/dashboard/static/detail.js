// One request in full: its timeline, its attempts, and why it went where it did.

import { read } from "./api.js";
import { byId, html, show } from "./dom.js";
import { badge, bar, count, duration, empty, note, NOTHING, path, segment, table } from "./parts.js";
import { state } from "./requests.js";

const PREFIX = "#request=";
const BILLED_SECONDS = 5; // Its GPU time can come after its end.
const THINNEST = 0.004; // Of the timeline, so that a short step can be seen.
const CANDIDATE_COLUMNS = [["Worker", "name"], ["Note", "plain"], ["Phase"], ["Predicted", "number"], ["Cached tokens", "number"]];

// The page's address says which is open, so that it can be sent to someone.
export class RequestDetail {
  #dialog = byId("detail");
  #keys;
  #id = null;
  #settled = false;

  constructor(keys) {
    this.#keys = keys;
    byId("find").addEventListener("submit", (event) => {
      event.preventDefault();
      this.open(byId("request-id").value.trim());
    });
    this.#dialog.addEventListener("close", () => {
      this.#id = null;
      history.replaceState(null, "", location.pathname + location.search);
    });
    this.#dialog.addEventListener("click", (event) => event.target === this.#dialog && this.#dialog.close());
  }

  open(id) {
    this.#id = id;
    this.#settled = false;
    history.replaceState(null, "", PREFIX + id);
    show(byId("detail-id"), id);
    show(byId("detail-body"), empty("Looking…"));
    this.#dialog.showModal();
    return this.#load();
  }

  close() {
    if (this.#dialog.open) this.#dialog.close();
  }

  refresh() {
    const wanted = location.hash.startsWith(PREFIX) && location.hash.slice(PREFIX.length);
    if (wanted && wanted !== this.#id) return this.open(wanted);
    return this.#id === null || this.#settled || this.#load();
  }

  async #load() {
    const id = this.#id;
    const { body, status, trouble } = await read(`requests/${encodeURIComponent(id)}`, this.#keys.headers);
    if (id !== this.#id) return;
    this.#settled = body ? body.seconds_ago > BILLED_SECONDS : status === 404;
    show(byId("detail-body"), body ? explained(body) : empty(trouble));
  }
}

function explained(request) {
  return [
    html("p", {}, state(request), request.error && badge("bad", request.error)),
    facts(request),
    html("h3", {}, "Timeline"),
    request.timeline.map((attempt) => timeline(attempt, request)),
    request.candidates.length > 0 && [
      html("h3", {}, "Candidates for the last attempt"),
      table("Candidates", CANDIDATE_COLUMNS, request.candidates.map(candidate)),
    ],
  ];
}

function facts(request) {
  const timed = (ms, predicted) => (ms ?? predicted) !== null && [duration(ms), predicted !== null && note(` predicted ${duration(predicted)}`)];
  const cached = request.cached_tokens === null ? "" : `, ${count(request.cached_tokens)} cached`;
  const exact = request.usage?.estimated === false;
  const entries = Object.entries({
    "In all": duration(request.duration_ms),
    "No output for": request.waited_ms !== null && duration(request.waited_ms),
    "First token": timed(request.ttft_ms, request.predicted_ttft_ms),
    "Per output token": timed(request.tpot_ms, request.predicted_tpot_ms),
    Prompt: `${exact ? "" : "about "}${count((exact ? request.usage : request).prompt_tokens)} tokens${cached}`,
    Output: request.usage && `${exact ? "" : "about "}${count(request.usage.completion_tokens)} tokens`,
    "GPU time": Object.entries(request.gpu_seconds_by_pool ?? {}).map(([pool, seconds]) => `${duration(seconds * 1000)} on ${pool}`).join(", "),
    Route: request.route,
    Model: request.model,
    Tenant: request.tenant,
    Priority: String(request.priority),
  });
  const fact = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
  return html("dl", { class: "facts" }, entries.filter(([, value]) => value).map(fact));
}

function timeline({ number, prefill, decode, reason, spans }, request) {
  const total = request.duration_ms || 1;
  const line = ({ step, worker, start_ms: start, duration_ms: ms, fault }) =>
    html(
      "li",
      {},
      html("span", {}, step, worker !== null && note(` on ${worker}`), fault && [" ", badge("bad", fault)]),
      bar(segment(fault ? "bad" : step, Math.max(ms / total, THINNEST), Math.min(start / total, 1 - THINNEST))),
      html("b", {}, duration(ms)),
    );
  const why = reason ?? (request.attempts ? "It waited for another attempt." : request.reason);
  return html(
    "section",
    { class: "attempt" },
    number !== null && html("p", {}, html("b", {}, `Attempt ${number}: `), path(prefill, decode)),
    html("p", { class: "note" }, why),
    html("ul", {}, spans.map(line)),
  );
}

function candidate({ worker, phase, predicted_ms: ms, cached_tokens: cached, obstacle, chosen }) {
  const remark = chosen ? badge("good", "chosen") : obstacle ? badge("warn", obstacle.replaceAll("_", " ")) : NOTHING;
  return [html("b", {}, worker), remark, phase, duration(ms), count(cached)];
}
