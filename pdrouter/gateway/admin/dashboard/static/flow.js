// Where answered requests went: a ribbon from each prefill pool to each decode pool.

import { html, svg } from "./dom.js";
import { empty, heading, note, percent, rate, sum } from "./parts.js";

const WHOLE = null; // In place of a prefill pool.
const THICKEST = 0.55; // Of one pool's row.

export function flow({ pools, traffic, pairs }) {
  const named = (role) => pools.filter((pool) => pool.roles.includes(role)).map((pool) => pool.name);
  const flows = traffic.flows;
  const sources = inFleetOrder(pools, [...named("prefill"), ...flows.map((f) => f.prefill_pool)]);
  const sinks = inFleetOrder(pools, [...named("decode"), ...named("both"), ...flows.map((f) => f.decode_pool)]);
  const total = sum(flows.map((f) => f.requests));
  const through = (side, name) => sum(flows.filter((f) => f[side] === name).map((f) => f.requests));
  const column = (side, role, names) =>
    html("div", { class: "nodes" }, names.map((name) =>
      html(
        "div",
        { class: `node ${name === WHOLE ? "both" : role}` },
        html("b", { title: name ?? "" }, name ?? "Not split"),
        note(`${name === WHOLE ? "whole" : role} · ${rate(through(side, name) / traffic.seconds)}/s`),
      )));
  const probes = Object.entries(pairs.verdicts).map(([verdict, n]) => `${n} ${verdict.replaceAll("_", " ")}`);
  return [
    heading("Flow between pools", note(`last ${Number(traffic.seconds.toPrecision(2))} s`)),
    html(
      "div",
      { class: "diagram" },
      column("prefill_pool", "prefill", sources),
      html("div", { class: "between" }, total ? ribbons(flows, sources, sinks, through) : empty("No answered requests")),
      column("decode_pool", "decode", sinks),
    ),
    html("ul", { class: "legend" }, flows.map((f) =>
      html(
        "li",
        {},
        f.prefill_pool === WHOLE ? `whole on ${f.decode_pool} ` : `${f.prefill_pool} → ${f.decode_pool} `,
        html("b", {}, percent(f.requests / total)),
      ))),
    probes.length > 0 && note(`Pair probes: ${probes.join(", ")}`),
  ];
}

// A fixed order keeps the pools from trading places as their traffic changes.
function inFleetOrder(pools, names) {
  const rank = (name) => {
    const index = pools.findIndex((pool) => pool.name === name);
    return index < 0 ? pools.length : index;
  };
  return [...new Set(names)].sort((a, b) => rank(a) - rank(b));
}

function ribbons(flows, sources, sinks, through) {
  const loads = [sources.map((n) => through("prefill_pool", n)), sinks.map((n) => through("decode_pool", n))];
  const scale = (THICKEST * 100) / Math.max(sources.length, sinks.length) / Math.max(...loads.flat());
  // Where the next ribbon meets each pool. They stack, centred on the pool's row.
  const [left, right] = loads.map((side) =>
    side.map((load, row) => ((row + 0.5) * 100) / side.length - (load * scale) / 2));
  const shapes = flows
    .map((f) => ({ ...f, from: sources.indexOf(f.prefill_pool), to: sinks.indexOf(f.decode_pool) }))
    .sort((a, b) => a.from - b.from || a.to - b.to)
    .map(({ from, to, requests, prefill_pool: source }) => {
      const [a, b, height] = [left[from], right[to], requests * scale];
      left[from] += height;
      right[to] += height;
      const d = `M0,${a} C50,${a} 50,${b} 100,${b} v${height} C50,${b + height} 50,${a + height} 0,${a + height}z`;
      return svg("path", { d, class: source === WHOLE ? "whole" : "split" });
    });
  const stops = [svg("stop", { offset: 0, class: "prefill" }), svg("stop", { offset: 1, class: "decode" })];
  return svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("linearGradient", { id: "handoff" }, stops),
    shapes,
  );
}
