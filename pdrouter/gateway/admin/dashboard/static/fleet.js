// The fleet as it is now: settings, headline figures, pools and barred pairs.

import { html, svg } from "./dom.js";
import { badge, bar, count, duration, empty, heading, note, path, percent, rate, segment, sum, table } from "./parts.js";

export const HISTORY_POINTS = 40;
const NEARLY_FULL = 0.9;
const STATE_KINDS = { healthy: "good", starting: "warn", draining: "warn", down: "bad" };
const WORKER_COLUMNS = [
  ["Worker", "name"],
  ["State"],
  ["Requests", "number"],
  ["Tokens due", "number minor"],
  ["KV use", "gauge"],
  ["Hit rate", "gauge"],
];
const SPEED_COLUMNS = [["Learned speed", "name"], ["Prefill", "number"], ["Step", "number"], ["Link", "number"]];

export function settings(status) {
  const policies = new Set([status.prefill_policy, status.decode_policy]);
  const item = (name, value) => html("li", {}, `${name} `, html("b", {}, value));
  const others = status.models.length - 1;
  return [
    others >= 0 && item("model", status.models[0] + (others ? ` and ${others} more` : "")),
    item("placement", status.placement),
    item("policy", [...policies].join(" / ")),
  ];
}

// What the tiles plot. The gateway keeps no history, so the page gathers its own.
export function figures({ traffic, running, queued, pools }) {
  return {
    perSecond: traffic.requests_per_s,
    running,
    queued,
    lost: traffic.outcomes.failed + traffic.outcomes.refused,
    up: sum(pools.map((pool) => pool.workers_up)),
  };
}

export function tiles(status, history) {
  const now = figures(status);
  const workers = sum(status.pools.map((pool) => pool.workers.length));
  const ended = sum(Object.values(status.traffic.outcomes));
  const tile = (key, title, value, detail, kind = "") =>
    html(
      "div",
      { class: `card tile ${kind}` },
      html("dt", {}, title),
      html("dd", {}, html("b", {}, value), note(detail), sparkline(history.map((h) => h[key]))),
    );
  return [
    tile("perSecond", "Throughput", rate(now.perSecond), "requests/s"),
    tile("running", "Running", count(now.running), "requests"),
    tile("queued", "Queued", count(now.queued), `of ${count(status.queue_limit)}`, now.queued > status.queue_limit / 2 ? "warn" : ""),
    tile("lost", "Failed or refused", count(now.lost), `of ${count(ended)}`, now.lost ? "bad" : ""),
    tile("up", "Workers up", count(now.up), `of ${count(workers)}`, now.up < workers ? "warn" : ""),
  ];
}

function sparkline(values) {
  const top = Math.max(...values) || 1;
  const points = values.length > 1 ? values : [...values, ...values];
  const line = points
    .map((value, index) => `${(index / (points.length - 1)) * 100},${22 - (value / top) * 20}`)
    .join(" ");
  return svg(
    "svg",
    { class: "spark", viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { points: `0,24 ${line} 100,24` }),
    svg("polyline", { points: line }),
  );
}

export function pools(status) {
  if (!status.pools.length) return html("div", { class: "card" }, empty("The fleet has no workers."));
  return status.pools.map((pool) =>
    html(
      "section",
      { class: "card pool", "aria-label": `Pool ${pool.name}` },
      heading(
        pool.name,
        pool.roles.map((role) => badge(role, role)),
        note([pool.dialect, ...pool.kv_dtypes, `${pool.workers_up} of ${pool.workers.length} up`].join(" · ")),
      ),
      table(`Workers of ${pool.name}`, WORKER_COLUMNS, pool.workers.map((w) => workerRow(w, pool))),
      speeds(pool),
      html("ul", { class: "problems" }, pool.workers.map(problem)),
    ),
  );
}

const isFailing = (worker) => worker.state === "healthy" && worker.breaker_open;

function problem(worker) {
  const text = worker.problem ?? (isFailing(worker) && "keeps failing requests, so they go elsewhere");
  return text && html("li", { class: "note" }, html("b", { class: "bad" }, worker.name), ` at ${worker.url} ${text}`);
}

function speeds(pool) {
  const perSecond = (tokens) => (tokens ? `${count(Math.round(tokens))} tokens/s` : "–");
  const rows = pool.workers
    .filter(({ learned }) => Object.values(learned).some(Boolean))
    .map(({ name, learned }) => [
      html("b", {}, name),
      perSecond(learned.prefill_tokens_per_s),
      duration(learned.step_seconds && learned.step_seconds * 1000),
      perSecond(learned.link_tokens_per_s),
    ]);
  return rows.length > 0 && table(`Learned speeds of ${pool.name}`, SPEED_COLUMNS, rows);
}

function workerRow(worker, pool) {
  const failing = isFailing(worker);
  const reports = worker.state === "healthy" || worker.state === "draining";
  const gauge = (kind, share) =>
    reports ? html("div", {}, bar(segment(kind, share)), html("span", {}, percent(share))) : "–";
  return [
    [
      html("b", { title: worker.url }, worker.name),
      pool.roles.length > 1 && badge(worker.role, worker.role),
    ],
    badge(`dot ${failing ? "bad" : STATE_KINDS[worker.state]}`, failing ? "failing" : worker.state),
    [count(worker.inflight), worker.other_requests > 0 && note(` +${count(worker.other_requests)}`)],
    count(worker.queued_tokens),
    gauge(worker.kv_usage >= NEARLY_FULL ? "bad" : worker.role, worker.kv_usage),
    gauge("neutral", worker.cache_hit_rate),
  ];
}

export function flaggedPairs({ flagged, flagged_count: total, barred_count: barred }) {
  const row = ({ prefill, decode, verdict, detail, remedy, pairs }) => [
    [path(prefill, decode), pairs > 1 && note(` and ${count(pairs - 1)} more`)],
    badge(verdict === "barred" || verdict === "failed" ? "bad" : "warn", verdict),
    remedy ? `${detail}. ${remedy}.` : detail,
  ];
  const unlisted = flagged.reduce((left, { pairs }) => left - pairs, total);
  return [
    heading(
      "Flagged pairs",
      barred > 0 && badge("bad", `${count(barred)} barred`),
      note("No request is split over a pair until it passes its probe"),
    ),
    table("Pairs", [["Pair", "name"], ["Verdict"], ["Why", "prose"]], flagged.map(row)),
    unlisted > 0 && note(`And ${count(unlisted)} more.`),
  ];
}
