// The fleet as it is now: settings, headline figures and barred pairs.

import { html, svg } from "./dom.js";
import { badge, count, duration, heading, note, path, rate, sum, table } from "./parts.js";

export const HISTORY_POINTS = 40;

export function settings(status) {
  const policies = new Set([status.prefill_policy, status.decode_policy]);
  const item = (name, value) => html("li", {}, `${name} `, html("b", {}, value));
  const others = status.models.length - 1;
  return [
    others >= 0 && item("model", status.models[0] + (others ? ` and ${others} more` : "")),
    item("placement", status.placement),
    item("policy", [...policies].join(" / ")),
    status.viewer !== null && status.tenants.length > 0 && item("traffic of", status.viewer),
  ];
}

// What the tiles plot. The gateway keeps no history, so the page gathers its own.
export function figures({ traffic, running, queued, pools, longest_waits: [longest] }) {
  return {
    perSecond: traffic.requests_per_s,
    running,
    queued,
    wait: (!longest?.flex && longest?.waited_ms) || 0,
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
    tile("wait", "Longest wait", duration(now.wait), "for output", now.wait && status.longest_waits[0].slow ? "warn" : ""),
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
    table("Pairs", [["Pair", "name"], ["Verdict", "plain"], ["Why", "prose"]], flagged.map(row)),
    unlisted > 0 && note(`And ${count(unlisted)} more.`),
  ];
}
