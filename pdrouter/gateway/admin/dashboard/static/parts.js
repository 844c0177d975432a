// Figures and small pieces that several cards share.

import { html, svg } from "./dom.js";

export const NOTHING = "–";
const TONES = { healthy: "good", draining: "neutral", starting: "warn", suspect: "warn", waiting: "warn", differs: "warn" };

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

export function since(seconds) {
  if (seconds === null) return NOTHING;
  const began = new Date(Date.now() - seconds * 1000);
  const clock = began.toLocaleString([], { hour: "numeric", minute: "2-digit", ...(seconds > 43200 && { month: "short", day: "numeric" }) });
  return [`${clock} `, note(`(${age(seconds).replace(" ", "\u00a0")})`)];
}

export const toneOf = (condition) => TONES[condition] ?? "bad";
export const condition = (name) => badge(`dot ${toneOf(name)}`, name);
export const badge = (kind, text) => html("span", { class: `badge ${kind}` }, text);
export const note = (...text) => html("span", { class: "note" }, text);
export const empty = (text) => html("p", { class: "empty" }, text);
export const heading = (title, ...beside) =>
  html("div", { class: "heading" }, html("h2", {}, title), beside);

// It opens a request, or sets the list's filters. `main.js` hears the click.
export const link = (goal, text, title = text) =>
  html("button", { type: "button", class: "link", "data-goal": JSON.stringify(goal), title }, text);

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

// A column is a [title, class] pair, and one with nothing in it is left out. Where there is no
// room for the columns, each row becomes a block, and each cell shows its own title.
export function table(label, columns, rows) {
  const used = columns
    .map(([title, kind = ""], index) => ({ title, kind, index }))
    .filter(({ index }) => rows.some((row) => row[index] !== NOTHING));
  const cell = (tag, { title, kind }, value) =>
    html(tag, { class: value === NOTHING ? `${kind} nothing` : kind, "data-title": title }, value);
  return html(
    "div",
    { class: "table" },
    html(
      "table",
      { "aria-label": label },
      html("thead", {}, html("tr", {}, used.map((column) => cell("th", column, column.title)))),
      html("tbody", {}, rows.map((row) => html("tr", {}, used.map((column) => cell("td", column, row[column.index]))))),
    ),
  );
}
