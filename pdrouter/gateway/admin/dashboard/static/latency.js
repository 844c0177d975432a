// How long recent streams took, beside their targets.

import { html, svg } from "./dom.js";
import { along, badge, bar, count, duration, heading, note, segment, sum } from "./parts.js";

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
    // With an allowance, a long prompt may be in time beyond the mark.
    const kind = target !== null && ms <= target ? "good" : target === null || figures.target_ms_per_1k_tokens ? "neutral" : "bad";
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

function verdict({ target_ms: target, target_ms_per_1k_tokens: more, within_target: share, out_of_reach: outOfReach }) {
  const goal = duration(target) + (more ? ` + ${duration(more)} per 1,000 tokens` : "");
  if (outOfReach && target !== null) return badge("bad", `Target ${goal} is out of reach`);
  if (share === null) return note(target === null ? "No target is set" : `Target ${goal}`);
  const [tone, text] = shareOf(share);
  return [badge(tone, `${text} within target`), " ", note(target === null ? "each tenant's own" : goal)];
}

// Rounded down, so that 100% means every one.
export const shareOf = (share) => [share >= 0.99 ? "good" : share >= 0.9 ? "warn" : "bad", `${Math.floor(share * 1000) / 10}%`];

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
