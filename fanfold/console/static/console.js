// Keeps the page current, and sends its forms. The server renders everything; this only patches what differs.
"use strict";

const PAUSE_MS = 2000;
const DOUBLE_CLICK_MS = 600;
const edited = new Set();
let latestRefresh = 0;
let sending = false;
let sentAt = -Infinity;
let toastTimer;

// Whatever a person is in the middle of stays exactly as it is, hidden fields included.
function inUse() {
  const field = document.activeElement?.closest("input, select, textarea");
  const menus = document.querySelectorAll("details.menu[open]");
  return [...edited, field?.form, ...menus].filter((element) => element?.isConnected);
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function patch(old, fresh, held) {
  if (held.includes(old) || old.nodeName === "OUTPUT" || old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (!isSelected(old)) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  // Children are paired by tag and id, and only forwards: moving one would lose its focus and scroll position.
  const kind = (node) => `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
  const drop = (node) => held.some((element) => node.contains(element)) || isSelected(node) || node.remove();
  const rest = [...old.childNodes];
  for (const child of [...fresh.childNodes]) {
    const reach = child.nodeType === Node.ELEMENT_NODE && child.hasAttribute("id") ? rest : upToNextId(rest, child);
    const place = reach.findIndex((node) => kind(node) === kind(child));
    if (place < 0) {
      old.insertBefore(child, rest[0] ?? null);
    } else {
      rest.splice(0, place).forEach(drop);
      patch(rest.shift(), child, held);
    }
  }
  rest.forEach(drop);
}

// A node without an id may not pass over one that has an id, and text may pass over nothing.
function upToNextId(nodes, child) {
  const end = child.nodeType === Node.ELEMENT_NODE ? nodes.findIndex((node) => node.hasAttribute?.("id")) : 1;
  return end < 0 ? nodes : nodes.slice(0, end);
}

async function refresh() {
  const ticket = ++latestRefresh;
  const offline = document.getElementById("offline");
  try {
    const response = await fetch(location.href);
    if (response.redirected) throw new Error("You have been signed out. Reload the page to sign in.");
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(fresh.querySelector(".empty p")?.firstChild.textContent ?? response.statusText);
    if (ticket === latestRefresh) patch(document.getElementById("page"), fresh.getElementById("page"), inUse());
    offline.hidden = true;
  } catch (error) {
    offline.textContent = `This page is out of date. ${error instanceof TypeError ? "The console does not answer." : error.message}`;
    offline.hidden = false;
  }
}

async function keepCurrent() {
  const began = performance.now();
  // An inbox that shifted under the pointer would turn a click into another wait's answer.
  const aiming = document.querySelector('form:is([action="/do/signal"], [action="/do/effect"]) button:hover');
  if (!document.hidden && !sending && !aiming && document.querySelector("#page[data-live]")) await refresh();
  setTimeout(keepCurrent, Math.max(PAUSE_MS, 5 * (performance.now() - began)));
}

function toast(message) {
  const element = document.getElementById("toast");
  element.textContent = message;
  element.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.hidden = true), 5000);
}

// A refusal links to where each remedy is carried out, and gives the command for any that the console lacks.
function showRemedies(output, { links = [], commands = [] }) {
  const element = (tag, properties) => Object.assign(document.createElement(tag), properties);
  for (const { purpose, command } of commands) output.append(`\n${purpose}: `, element("code", { textContent: command }));
  for (const { label, href } of links) output.append("\n", element("a", { textContent: label, href }));
}

async function send(form, button) {
  const output = form.querySelector(":scope > output");
  const body = new URLSearchParams(new FormData(form, button));
  edited.add(form);
  form.setAttribute("aria-busy", "true");
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    const answer = await response.json();
    output.className = response.ok ? "" : "refused";
    output.textContent = answer.error ?? (answer.stay ? answer.message : "");
    showRemedies(output, answer);
    if (answer.go) return location.assign(answer.go);
    if (output.textContent) return output.scrollIntoView({ block: "nearest" });
    toast(answer.message);
    form.reset();
    edited.delete(form);
    document.activeElement?.blur();
    closeMenus();
    await refresh();
  } catch {
    output.className = "refused";
    output.textContent = "The console did not answer. See whether it was done before you try again.";
  } finally {
    form.removeAttribute("aria-busy");
  }
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll("details.menu[open]")) if (!menu.contains(except ?? null)) menu.open = false;
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.getAttribute("action").startsWith("/do/")) return;
  event.preventDefault();
  // The second half of a double click would land on whatever has taken the first form's place.
  if (sending || performance.now() - sentAt < DOUBLE_CLICK_MS) return;
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) return;
  sending = true;
  sentAt = performance.now();
  await send(form, event.submitter);
  sending = false;
});

document.addEventListener("input", ({ target }) => {
  const form = target.form;
  if (!form) return;
  if ("all" in target.dataset) for (const box of form.querySelectorAll("input[name=id]")) box.checked = target.checked;
  edited.add(form);
  // A list whose boxes are all clear again goes back to being live.
  if (target.closest("table") && target.type === "checkbox" && !form.querySelector("input:checked")) {
    edited.delete(form);
    target.blur();
  }
});
document.addEventListener("click", (event) => closeMenus(event.target));
document.addEventListener("keydown", (event) => event.key === "Escape" && closeMenus());
setTimeout(keepCurrent, PAUSE_MS);
