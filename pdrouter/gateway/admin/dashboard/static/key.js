// The key that the viewer typed, and the form that asks for it.

import { byId } from "./dom.js";

const STORED = "pdrouter-key";

export class KeyForm {
  #key = "";

  constructor(onEntered) {
    withStorage((storage) => (this.#key = storage.getItem(STORED) ?? ""));
    byId("unlock").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#key = byId("key").value.trim();
      withStorage((storage) => storage.setItem(STORED, this.#key));
      byId("key").value = "";
      byId("unlock").hidden = true;
      onEntered();
    });
  }

  get headers() {
    return this.#key ? { authorization: `Bearer ${this.#key}` } : {};
  }

  ask() {
    if (!byId("unlock").hidden) return;
    byId("key-problem").textContent = this.#key ? "That key was refused." : "";
    byId("unlock").hidden = false;
    byId("key").focus();
  }
}

function withStorage(use) {
  try {
    use(sessionStorage);
  } catch {
    // Storage is turned off, so the key lasts until the page is reloaded.
  }
}
