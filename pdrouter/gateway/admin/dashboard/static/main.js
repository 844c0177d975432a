// Polls the gateway's status and keeps the page in step with it.

import { byId, show } from "./dom.js";
import * as fleet from "./fleet.js";
import { flow } from "./flow.js";
import { KeyForm } from "./key.js";
import { PromptBox } from "./prompt.js";
import { decisions, latency } from "./requests.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

class Dashboard {
  #main = document.querySelector("main");
  #keys = new KeyForm(() => this.#resume());
  #prompt = new PromptBox(this.#keys);
  #history = [];
  #lastHeard = null;
  #paused = false;
  #timer = null;
  #round = 0; // An answer from an earlier round, such as one to the previous key, is dropped.

  constructor() {
    byId("pause").addEventListener("click", () => (this.#paused ? this.#resume() : this.#pause()));
    this.#resume();
  }

  #pause() {
    this.#paused = true;
    this.#cancelPoll();
    byId("pause").textContent = "Resume";
    setState("", "Paused");
  }

  #resume() {
    this.#paused = false;
    byId("pause").textContent = "Pause";
    this.#poll();
  }

  #cancelPoll() {
    clearTimeout(this.#timer);
    return ++this.#round;
  }

  async #poll() {
    const round = this.#cancelPoll();
    const reply = document.hidden ? {} : await fetchStatus(this.#keys.headers);
    if (round !== this.#round) return;
    this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    if (reply.status) this.#draw(reply.status);
    else if (reply.locked) this.#lock();
    else if (reply.trouble) this.#warn(reply.trouble);
  }

  #draw(status) {
    this.#lastHeard = new Date();
    this.#history = [...this.#history, fleet.figures(status)].slice(-fleet.HISTORY_POINTS);
    if (status.ready) setState("good", "Ready");
    else setState("bad", "Not ready");
    setTrouble(status.ready ? "" : "No worker or pair of workers can serve a request.");
    show(byId("settings"), fleet.settings(status));
    show(byId("tiles"), fleet.tiles(status, this.#history));
    show(byId("pairs"), fleet.flaggedPairs(status.pairs));
    byId("pairs").hidden = status.pairs.flagged_count === 0;
    show(byId("flow"), flow(status));
    show(byId("latency"), latency(status));
    show(byId("pools"), fleet.pools(status));
    show(byId("decisions"), decisions(status));
    this.#prompt.offer(status.models);
    this.#main.hidden = false;
    this.#main.classList.remove("stale");
  }

  #lock() {
    this.#cancelPoll();
    this.#main.hidden = true;
    show(byId("settings"));
    setState("warn", "Locked");
    setTrouble("");
    this.#keys.ask();
  }

  #warn(trouble) {
    const since = this.#lastHeard ? ` These figures are from ${this.#lastHeard.toLocaleTimeString()}.` : "";
    this.#main.classList.add("stale");
    setState("bad", "Unreachable");
    setTrouble(`${trouble}${since} Trying again.`);
  }
}

async function fetchStatus(headers) {
  try {
    const response = await fetch("admin/status", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 401) return { locked: true };
    if (!response.ok) return { trouble: `The gateway, or a proxy before it, answered ${response.status}.` };
    return { status: await response.json() };
  } catch {
    return { trouble: "The gateway is unreachable." };
  }
}

function setState(kind, text) {
  byId("state").className = `badge dot ${kind}`;
  show(byId("state"), text);
}

function setTrouble(text) {
  byId("trouble").hidden = !text;
  show(byId("trouble"), text);
}

new Dashboard();
