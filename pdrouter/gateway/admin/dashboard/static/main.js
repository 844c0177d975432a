// Polls the gateway's status and keeps the page in step with it.

import { read } from "./api.js";
import { RequestDetail } from "./detail.js";
import { byId, show, showCard } from "./dom.js";
import * as fleet from "./fleet.js";
import { flow } from "./flow.js";
import { KeyForm } from "./key.js";
import { latency } from "./latency.js";
import { count } from "./parts.js";
import { pools } from "./pools.js";
import { problems } from "./problems.js";
import { PromptBox } from "./prompt.js";
import { RequestList } from "./requests.js";
import { tenants, UsageCard } from "./tenants.js";

const POLL_MS = 1000;

class Dashboard {
  #main = document.querySelector("main");
  #keys = new KeyForm(() => this.#resume());
  #prompt = new PromptBox(this.#keys);
  #requests = new RequestList(this.#keys);
  #detail = new RequestDetail(this.#keys);
  #usage = new UsageCard(this.#keys);
  #openPools = new Set(); // Those that show all their workers.
  #status = null;
  #history = [];
  #lastHeard = null;
  #paused = false;
  #timer = null;
  #round = 0; // An answer from an earlier round, such as one to the previous key, is dropped.

  constructor() {
    byId("pause").addEventListener("click", () => (this.#paused ? this.#resume() : this.#pause()));
    this.#main.addEventListener("click", (event) => this.#follow(event.target));
    this.#resume();
  }

  #follow(target) {
    const pool = target.closest("[data-pool]")?.dataset.pool;
    if (pool !== undefined) {
      if (!this.#openPools.delete(pool)) this.#openPools.add(pool);
      show(byId("pools"), pools(this.#status, this.#openPools));
    }
    // A request's whole row opens it, unless its text is being selected.
    const row = getSelection().isCollapsed ? target.closest("#request-list tr") : null;
    const link = target.closest("[data-goal]") ?? row?.querySelector("[data-goal]");
    const goal = link && JSON.parse(link.dataset.goal);
    if (goal?.request) this.#detail.open(goal.request);
    else if (goal) this.#requests.filter(goal);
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
    const reply = document.hidden ? {} : await read("status", this.#keys.headers);
    if (round !== this.#round) return;
    if (reply.status === 401) return this.#lock();
    try {
      if (reply.trouble) this.#warn(reply.trouble);
      if (reply.body) {
        this.#draw(reply.body);
        await Promise.all([this.#requests.refresh(), this.#detail.refresh(), this.#usage.refresh()]);
      }
    } finally {
      if (round === this.#round) this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    }
  }

  #draw(status) {
    this.#status = status;
    this.#lastHeard = new Date();
    this.#history = [...this.#history, fleet.figures(status)].slice(-fleet.HISTORY_POINTS);
    const found = status.problems.length + status.unlisted_problems;
    if (!status.ready) setState("bad", "Not ready");
    else if (found) setState("warn", `Ready, with ${count(found)} ${found === 1 ? "problem" : "problems"}`);
    else setState("good", "Ready");
    setTrouble(status.ready ? "" : "No worker or pair of workers can serve a request.");
    show(byId("settings"), fleet.settings(status));
    showCard("problems", found > 0 && problems(status));
    show(byId("tiles"), fleet.tiles(status, this.#history));
    showCard("pairs", status.pairs.flagged_count > 0 && fleet.flaggedPairs(status.pairs));
    show(byId("flow"), flow(status));
    show(byId("latency"), latency(status));
    showCard("tenants", status.tenants.length > 0 && tenants(status));
    show(byId("pools"), pools(status, this.#openPools));
    this.#requests.offer(status);
    this.#prompt.offer(status);
    this.#main.hidden = false;
    this.#main.classList.remove("stale");
  }

  #lock() {
    this.#cancelPoll();
    this.#main.hidden = true;
    this.#detail.close();
    this.#requests.clear();
    this.#usage.clear();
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

function setState(kind, text) {
  byId("state").className = `badge dot ${kind}`;
  show(byId("state"), text);
}

function setTrouble(text) {
  byId("trouble").hidden = !text;
  show(byId("trouble"), text);
}

new Dashboard();
