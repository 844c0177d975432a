// The list of running and recent requests, and its filters.

import { read } from "./api.js";
import { byId, html, show } from "./dom.js";
import { age, badge, count, duration, empty, link, note, NOTHING, path, table } from "./parts.js";

const FEW = 8;
const MANY = 100;
const HOLD_MS = 2000; // Rows stay where they are while someone is choosing one.
const OUTCOME_TONES = { ok: "good", rejected: "warn", refused: "bad", failed: "bad", abandoned: "" };
const COLUMNS = [
  ["Request", "name id"],
  ["State", "plain"],
  ["Tenant"],
  ["Placement"],
  ["No output for", "number"],
  ["TTFT", "number"],
  ["Total", "number"],
  ["Ended", "number"],
];

export class RequestList {
  #form = byId("filters");
  #keys;
  #limit = FEW;
  #heldUntil = 0;
  #round = 0; // An answer to earlier filters is dropped.

  constructor(keys) {
    this.#keys = keys;
    this.#form.addEventListener("change", () => this.#load());
    byId("more").addEventListener("click", () => {
      this.#limit = this.#limit === FEW ? MANY : FEW;
      this.#load();
    });
    for (const event of ["pointermove", "focusin"]) {
      byId("request-list").addEventListener(event, () => (this.#heldUntil = performance.now() + HOLD_MS));
    }
  }

  offer({ pools, tenants, viewer }) {
    const { worker, tenant } = this.#form.elements;
    offer(worker, pools.flatMap((pool) => pool.workers.map((it) => it.name)));
    offer(tenant, tenants.map((it) => it.name));
    tenant.hidden = viewer !== null || tenant.length < 2;
  }

  filter({ only = "all", worker = "", tenant = "" }) {
    for (const [name, value] of Object.entries({ only, worker, tenant })) this.#form.elements[name].value = value;
    byId("requests").scrollIntoView({ block: "nearest" });
    this.#load();
  }

  clear() {
    this.#form.reset();
    show(byId("request-list"));
  }

  refresh() {
    return this.#load({ unlessHeld: true });
  }

  async #load({ unlessHeld = false } = {}) {
    const round = unlessHeld ? this.#round : ++this.#round;
    const query = new URLSearchParams([...new FormData(this.#form), ["limit", this.#limit]]);
    const { body, trouble } = await read(`requests?${query}`, this.#keys.headers);
    if (round !== this.#round || (unlessHeld && performance.now() < this.#heldUntil)) return;
    const { requests, total } = body ?? { requests: [], total: 0 };
    const none = trouble ?? "No running or recent request fits.";
    show(byId("request-list"), requests.length ? table("Requests", COLUMNS, requests.map(row)) : empty(none));
    show(byId("listed"), total ? `${count(requests.length)} of ${count(total)}; longest wait first, then the latest to end` : "");
    show(byId("more"), this.#limit === FEW ? "Show more" : "Show fewer");
    byId("more").hidden = total <= FEW;
  }
}

// What is chosen stays on offer, though it may have left the fleet. An open menu is left alone.
function offer(select, names) {
  if (document.activeElement === select) return;
  const chosen = select.value;
  const sorted = [...new Set([...names, chosen])].filter(Boolean).sort(new Intl.Collator("en", { numeric: true }).compare);
  show(select, select.options[0].cloneNode(true), sorted.map((name) => html("option", { value: name }, name)));
  select.value = chosen;
}

function row(request) {
  const running = request.outcome === "running";
  return [
    link({ request: request.request_id }, request.request_id),
    state(request),
    request.tenant || NOTHING,
    request.decode === null ? NOTHING : [path(request.prefill, request.decode), request.attempts > 1 && note(` attempt ${request.attempts}`)],
    duration(request.waited_ms),
    duration(request.ttft_ms),
    duration(request.duration_ms),
    running ? NOTHING : `${age(request.seconds_ago)} ago`,
  ];
}

export function state({ outcome, status, step, slow, flex }) {
  // A stream that broke had already been given a 200.
  const words = outcome === "running" ? (step === "queue" ? "queued" : `running: ${step}`) : status >= 400 ? `${outcome} ${status}` : outcome;
  return [badge(OUTCOME_TONES[outcome] ?? "prefill", words), slow && badge("warn", "slow"), flex && badge("", "flex")];
}
