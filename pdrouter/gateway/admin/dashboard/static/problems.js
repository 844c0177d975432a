// What an operator has to see to, with the cause and since when.

import { html } from "./dom.js";
import { condition, count, heading, link, note, since, table } from "./parts.js";

const COLUMNS = [["What", "name"], ["State", "plain"], ["Cause", "prose"], ["Since", "number inline"]];

export function problems({ problems, unlisted_problems: unlisted, pools }) {
  const poolOf = new Map(pools.flatMap((pool) => pool.workers.map((worker) => [worker.name, pool.name])));
  const subject = ({ about, name }) => {
    if (about === "worker") return [link({ worker: name }, name), note(` in ${poolOf.get(name)}`)];
    if (about === "requests") return link({ only: "running" }, name);
    return html("b", {}, about === "pairs" ? name : `${about} ${name}`);
  };
  const row = (it) => [subject(it), condition(it.condition), it.cause, since(it.since_seconds)];
  return [
    heading("Needs attention", note("Choose a name to see its requests")),
    table("Problems", COLUMNS, problems.map(row)),
    unlisted > 0 && note(`And ${count(unlisted)} more workers, first in their pools below.`),
  ];
}
