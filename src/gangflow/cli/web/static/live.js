// Keeps a page up to date: fetches it again, and changes what differs in its [data-live] parts and in its forms.
// Elements are changed in place, so they keep their focus, their scroll position and what has been typed or ticked.
const pause = (seconds) => new Promise((resume) => setTimeout(resume, 1000 * seconds));
const FILTERS = "form:not(#choice)"; // the forms that say what a page shows
const filters = document.querySelectorAll(FILTERS);
const SET_BY_READER = ["open", "style"]; // attributes of an unfolded <details>, and of a resized frame

function isBeingRead(part) {
  const selection = getSelection();
  return part.scrollTop !== 0 || (!selection.isCollapsed && selection.containsNode(part, true));
}

// Siblings with the same key are paired in order. Give an element an id if others may come before it.
const keyOf = (node) => `${node.nodeName} ${node.id} ${node.getAttribute("name")}`;
const isField = (node) => node.matches("select, input:not([type=checkbox])");
const defaultOf = (field) => field.defaultValue ?? (field.querySelector("[selected]") ?? field.options[0])?.value;

function morphChildren(parent, fresh) {
  const unpaired = new Map();
  for (const child of parent.children) {
    if (!unpaired.has(keyOf(child))) unpaired.set(keyOf(child), []);
    unpaired.get(keyOf(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((node) => [node instanceof Element && unpaired.get(keyOf(node))?.shift(), node]);
  const kept = new Set(pairs.map(([old]) => old));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let place = parent.firstChild;
  for (const [old, node] of pairs) {
    if (old === place) place = place.nextSibling;
    else parent.insertBefore(old || node, place);
    if (old) morph(old, node);
  }
}

function morph(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  if (node instanceof HTMLIFrameElement) return updateCard(node, fresh);
  const before = isField(node) && defaultOf(node);
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (SET_BY_READER.includes(name) || node.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) node.setAttribute(name, fresh.getAttribute(name));
    else node.removeAttribute(name);
  }
  morphChildren(node, fresh);
  if (isField(node) && defaultOf(node) !== before) node.value = defaultOf(node);
}

function updateCard(frame, fresh) {
  const isAnother = frame.getAttribute("src") !== fresh.getAttribute("src");
  if (isAnother || frame.contentDocument?.URL !== frame.src) return frame.replaceWith(fresh); // or it has not loaded
  if (frame.dataset.hash === fresh.dataset.hash) return;
  frame.dataset.hash = fresh.dataset.hash;
  // A reload keeps the card's own position, but not that of a long table in it.
  const elements = () => [...(frame.contentDocument?.querySelectorAll("pre, div") ?? [])];
  const places = elements().map((it) => [it.scrollLeft, it.scrollTop]);
  const restore = (it, index) => places[index]?.some(Boolean) && it.scrollTo(...places[index]);
  frame.onload = () => elements().forEach(restore);
  frame.contentWindow.location.reload();
}

// A link may have moved to another row, as the rows before it have changed.
function keepingFocus(change) {
  const address = document.activeElement?.getAttribute("href");
  const part = document.activeElement?.closest("[data-live]");
  change();
  if (!address || !part || document.activeElement?.getAttribute("href") === address) return;
  const links = [...part.querySelectorAll("a:not([tabindex])")];
  links.find((link) => link.getAttribute("href") === address)?.focus({ preventScroll: true });
}

// Returns whether every part is now up to date.
function update(page) {
  if (document.getElementById("error")) location.reload(); // the store is back
  const differs = ([node, fresh]) => fresh && fresh.innerHTML !== node.innerHTML;
  const parts = [...document.querySelectorAll("[data-live]")].map((it) => [it, page.getElementById(it.id)]).filter(differs);
  const forms = [...filters].map((it, index) => [it, page.querySelectorAll(FILTERS)[index]]).filter(differs);
  const free = parts.filter(([part]) => !isBeingRead(part));
  // Fields say what the parts show, so they change with all of those or not at all.
  if (forms.length && free.length < parts.length) return false;
  keepingFocus(() => [...forms, ...free].forEach(([node, fresh]) => morphChildren(node, fresh)));
  dispatchEvent(new Event("updated"));
  return free.length === parts.length;
}

// Returns the page, or else why there is none.
async function load(address) {
  try {
    const reply = await fetch(address);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    return reply.ok ? { page } : { problem: page.querySelector("#error h1")?.textContent ?? reply.statusText };
  } catch {
    return { problem: "No news from gangflow ui" };
  }
}

async function follow() {
  let { wait, next = location.href } = document.querySelector("main").dataset;
  let cost = 0;
  while (wait !== undefined) {
    // A page that is dear to draw is asked for less often.
    await pause(Number(wait) && Math.max(wait, 5 * cost));
    if (document.hidden && Number(wait)) continue;
    const began = performance.now();
    const { page, problem } = await load(next);
    cost = page ? (performance.now() - began) / 1000 : 0;
    document.getElementById("stale").hidden = Boolean(page);
    if (problem) document.getElementById("stale").textContent = `${problem}. Trying again.`;
    if (page && update(page)) ({ wait, next = next } = page.querySelector("main").dataset);
    else wait = 2;
  }
}

// After Back or Forward, a browser would put what was last entered into the fields, which is what led to another page.
for (const form of filters) {
  form.autocomplete = "off";
  form.addEventListener("change", ({ target }) => target.type !== "search" && form.requestSubmit());
}
addEventListener("pageshow", ({ persisted }) => persisted && filters.forEach((form) => form.reset()));
follow();
