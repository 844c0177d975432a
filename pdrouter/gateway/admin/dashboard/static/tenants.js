// Each tenant's recent traffic, and what it has used since the gateway started.

import { read } from "./api.js";
import { showCard } from "./dom.js";
import { shareOf } from "./latency.js";
import { badge, count, heading, link, note, NOTHING, sum, table } from "./parts.js";

const USAGE_POLL_MS = 10_000; // It has a row for every tenant and model.
const USAGE_ROWS = 20;
const numbers = (...titles) => titles.map((title) => [title, "number"]);
const COLUMNS = [["Tenant", "name"], ...numbers("Running", "Queued", "Ended", "Failed or refused", "GPU-seconds", "TTFT in target", "TPOT in target")];
const USAGE_COLUMNS = [["Tenant", "name"], ...numbers("Requests", "Refused", "Prompt tokens", "Cached", "Output tokens", "GPU-seconds")];

const gpuSeconds = (seconds) => seconds.toLocaleString("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

export function tenants({ tenants, traffic }) {
  const within = (share) => (share === null ? NOTHING : badge(...shareOf(share)));
  const row = (it) => [
    link({ tenant: it.name }, it.name),
    ...[it.running, it.queued, it.ended, it.unanswered].map(count),
    gpuSeconds(it.gpu_seconds),
    within(it.ttft_within_target),
    within(it.tpot_within_target),
  ];
  return [heading("Tenants", note(`last ${Number(traffic.seconds.toPrecision(2))} s`)), table("Tenants", COLUMNS, tenants.map(row))];
}

export class UsageCard {
  #keys;
  #dueAt = 0;

  constructor(keys) {
    this.#keys = keys;
  }

  // What one key was shown is not left for the next.
  clear() {
    this.#dueAt = 0;
    showCard("usage", false);
  }

  async refresh() {
    if (performance.now() < this.#dueAt) return;
    this.#dueAt = performance.now() + USAGE_POLL_MS;
    const { body } = await read("usage", this.#keys.headers);
    if (!body) return;
    const used = body.tenants.filter((it) => it.models.length).sort((a, b) => b.gpu_seconds - a.gpu_seconds);
    const row = (it) => [it.name, ...[it.requests, it.refused, it.prompt_tokens, it.cached_tokens, it.completion_tokens].map(count), gpuSeconds(it.gpu_seconds)];
    const rest = used.slice(USAGE_ROWS);
    showCard("usage", used.length > 0 && [
      heading("Usage", body.silent_processes > 0 && badge("warn", "incomplete"), note("since each process started")),
      table("Usage", USAGE_COLUMNS, used.slice(0, USAGE_ROWS).map(row)),
      rest.length > 0 && note(`And ${count(rest.length)} more, with ${gpuSeconds(sum(rest.map((it) => it.gpu_seconds)))} GPU-seconds.`),
    ]);
  }
}
