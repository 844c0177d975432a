// Recent requests: how long they took, and why each went where it did.

import { html, svg } from "./dom.js";
import { age, along, badge, bar, count, duration, empty, heading, note, path, segment, sum, table } from "./parts.js";

const OUTCOME_KINDS = { rejected: "warn", refused: "bad", failed: "bad", abandoned: "" };
const DECISION_COLUMNS = [
  ["Ago", "number"],
  ["Placement", "name"],
  ["Why", "prose"],
  ["TTFT", "number"],
  ["Total", "number"],
];

export function latency({ ttft, tpot, ttft_stages_ms: stagesMs }) {
  return [
    heading("Latency", note(`${count(ttft.samples)} recent ${ttft.samples === 1 ? "stream" : "streams"}`)),
    html("div", { class: "measures" }, measure("Time to first token", ttft), measure("Time per output token", tpot)),
    ttft.samples ? stages(Object.entries(stagesMs)) : note("Only streamed answers show when their tokens come."),
  ];
}

function measure(title, figures) {
  const target = figures.target_ms;
  const end = Math.max(figures.p99_ms ?? 0, target ?? 0) * 1.08 || 1;
  const mark = () => target !== null && svg("line", { x1: along(target / end), x2: along(target / end), y2: "100%" });
  const row = (name) => {
    const ms = figures[`${name}_ms`];
    const kind = target === null ? "neutral" : ms > target ? "bad" : "good";
    return [note(name), bar(segment(kind, ms / end), mark()), html("b", {}, duration(ms))];
  };
  return html(
    "div",
    {},
    html("h3", {}, title),
    html("div", { class: "percentiles" }, ["p50", "p90", "p99"].map(row)),
    verdict(figures),
  );
}

function verdict({ target_ms: target, within_target: share, out_of_reach: outOfReach }) {
  if (target === null) return note("No target is set");
  if (outOfReach) return badge("bad", `Target ${duration(target)} is out of reach`);
  if (share === null) return note(`Target ${duration(target)}`);
  // Rounded down, so that 100% means every one.
  const text = `${Math.floor(share * 1000) / 10}% within ${duration(target)}`;
  return badge(share >= 0.99 ? "good" : share >= 0.9 ? "warn" : "bad", text);
}

function stages(entries) {
  const times = entries.map(([, ms]) => ms);
  const total = sum(times) || 1;
  return html(
    "div",
    { class: "stages" },
    html("h3", {}, `Stages of the mean first token, ${duration(sum(times))}`),
    bar(entries.map(([stage, ms], i) => segment(stage, ms / total, sum(times.slice(0, i)) / total))),
    html("ul", { class: "legend" }, entries.map(([stage, ms]) =>
      html("li", {}, html("i", { class: stage }), `${stage.replace("_", " ")} `, html("b", {}, duration(ms))))),
  );
}

export function decisions(status) {
  const rows = status.decisions.map((decision) => [
    note(age(decision.seconds_ago)),
    placement(decision),
    [outcome(decision), decision.reason],
    duration(decision.ttft_ms),
    duration(decision.duration_ms),
  ]);
  return [
    heading("Recent decisions", note("newest first")),
    rows.length ? table("Decisions", DECISION_COLUMNS, rows) : empty("No request has ended yet. Try a prompt."),
  ];
}

function placement({ prefill, decode, request_id: id, route }) {
  const workers = decode === null ? note("none") : path(prefill, decode);
  return html("span", { title: `${route}, request ${id}` }, workers);
}

function outcome({ outcome, status }) {
  // A stream that broke had already been given a 200.
  return outcome !== "ok" && [badge(OUTCOME_KINDS[outcome], status >= 400 ? `${outcome} ${status}` : outcome), " "];
}
