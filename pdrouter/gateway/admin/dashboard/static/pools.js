// Each pool's workers, the sick ones first.

import { html } from "./dom.js";
import { badge, bar, condition, count, duration, empty, heading, link, note, NOTHING, percent, segment, since, table, toneOf } from "./parts.js";

const SHOWN_WORKERS = 4; // Besides those that are not healthy.
const NEARLY_FULL = 0.9;
const COLUMNS = [
  ["Worker", "name"],
  ["State", "plain"],
  ["Revision"],
  ["Requests", "number"],
  ["Tokens due", "number"],
  ["KV use", "gauge"],
  ["Hit rate", "gauge"],
  ["Prefill", "number"],
  ["Step", "number"],
  ["Link", "number"],
];

export function pools(status, opened) {
  if (!status.pools.length) return html("div", { class: "card" }, empty("The fleet has no workers."));
  const worstFirst = status.pools.toSorted((a, b) => sickShare(b) - sickShare(a));
  return worstFirst.map((pool) => card(pool, opened.has(pool.name)));
}

const sickShare = (pool) => (pool.workers_up ? 1 - pool.workers_up / pool.workers.length : 1);

function card(pool, isOpen) {
  const { name, workers } = pool;
  const usual = SHOWN_WORKERS + workers.filter((worker) => worker.condition !== "healthy").length;
  const facts = [pool.dialect, ...pool.kv_dtypes, ...revisions(workers), `${pool.workers_up} of ${workers.length} up`];
  const marks = workers.map((worker) => html("i", { class: toneOf(worker.condition), title: `${worker.name}: ${worker.condition}` }));
  return html(
    "section",
    { class: "card pool", "aria-label": `Pool ${name}` },
    heading(
      name,
      pool.roles.map((role) => badge(role, role)),
      html("span", { class: "marks", "aria-hidden": "true" }, marks),
      note(facts.filter(Boolean).join(" · ")),
    ),
    workers.length
      ? table(`Workers of ${name}`, COLUMNS, (isOpen ? workers : workers.slice(0, usual)).map((it) => row(it, pool)))
      : empty("This pool has no workers."),
    workers.length > usual &&
      html("button", { type: "button", class: "quiet", "data-pool": name, "aria-expanded": isOpen }, isOpen ? "Show fewer" : `Show all ${count(workers.length)}`),
  );
}

// While an upgrade is under way.
function revisions(workers) {
  const counts = Map.groupBy(workers, (worker) => worker.revision || "unknown");
  return counts.size > 1 ? [...counts].map(([revision, each]) => `${each.length} at ${revision}`) : [];
}

function row(worker, pool) {
  const reports = worker.state === "healthy" || worker.state === "draining";
  const gauge = (kind, share) => (reports ? html("div", {}, bar(segment(kind, share)), html("span", {}, percent(share))) : NOTHING);
  const perSecond = (tokens) => (tokens ? `${count(Math.round(tokens))} tokens/s` : NOTHING);
  const { learned } = worker;
  return [
    [
      link({ worker: worker.name }, worker.name, worker.url),
      pool.roles.length > 1 && badge(worker.role, worker.role),
      worker.cause && html("p", { class: "note" }, `${worker.url} ${worker.cause}; since `, since(worker.since_seconds)),
    ],
    condition(worker.condition),
    worker.revision || NOTHING,
    [count(worker.inflight), worker.other_requests > 0 && note(` +${count(worker.other_requests)}`)],
    count(worker.queued_tokens),
    gauge(worker.kv_usage >= NEARLY_FULL ? "bad" : worker.role, worker.kv_usage),
    gauge("neutral", worker.cache_hit_rate),
    perSecond(learned.prefill_tokens_per_s),
    duration(learned.step_seconds && learned.step_seconds * 1000),
    perSecond(learned.link_tokens_per_s),
  ];
}
