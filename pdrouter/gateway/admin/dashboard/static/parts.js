// Figures and small pieces that several cards share.

import { html, svg } from "./dom.js";

const NOTHING = "–";

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const count = (value) => value.toLocaleString("en-US");
export const rate = (value) => value.toFixed(value >= 100 || value === 0 ? 0 : value >= 1 ? 1 : 2);
export const percent = (share) => `${Math.round(share * 100)}%`;

export function duration(ms) {
  if (ms === null) return NOTHING;
  if (ms >= 1000) return `${(ms / 1000).toFixed(ms >= 10000 ? 0 : 2)} s`;
  return `${ms.toFixed(ms >= 10 || ms === 0 ? 0 : 1)} ms`;
}

export function age(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  return seconds < 3600 ? `${Math.floor(seconds / 60)} min` : `${Math.floor(seconds / 3600)} h`;
}

export const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
export const note = (...text) => html("span", { class: "note" }, text);
export const empty = (text) => html("p", { class: "empty" }, text);
export const heading = (title, ...beside) =>
  html("div", { class: "heading" }, html("h2", {}, title), beside);

export function path(prefill, decode) {
  const worker = (role, name) => html("b", { class: role }, name);
  if (prefill === null) return [worker("both", decode), " whole"];
  return [worker("prefill", prefill), " → ", worker("decode", decode)];
}

// Sizes are SVG attributes, because the page's security policy forbids inline styles.
export const along = (share) => `${(Math.min(1, Math.max(0, share)) * 100).toFixed(2)}%`;
export const bar = (...shapes) => svg("svg", { class: "bar", "aria-hidden": "true" }, shapes);
export const segment = (kind, share, start = 0) =>
  svg("rect", { class: kind, x: along(start), width: along(share), height: "100%" });

// A column is a [title, class] pair. The region takes focus so that a keyboard can scroll it.
export function table(label, columns, rows) {
  const cells = (tag, values) =>
    values.map((value, index) => html(tag, { class: columns[index][1] ?? "" }, value));
  return html(
    "div",
    { class: "scroll", role: "region", "aria-label": label, tabindex: 0 },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, cells("th", columns.map(([title]) => title)))),
      html("tbody", {}, rows.map((row) => html("tr", {}, cells("td", row)))),
    ),
  );
}
