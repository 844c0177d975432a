// Builds and updates elements. Every string becomes a text node, so no name can become markup.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);
export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false));
  return element;
}

// Changes only what differs, so focus, selected text and scroll positions survive a refresh.
export function show(parent, ...children) {
  reconcile(parent, html("div", {}, children));
}

export function showCard(id, content) {
  byId(id).hidden = !content;
  show(byId(id), content);
}

function reconcile(parent, model) {
  const wanted = [...model.childNodes];
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
  });
  for (const extra of present.slice(wanted.length)) extra.remove();
}

function update(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) old.setAttribute(name, value);
  reconcile(old, node);
}
