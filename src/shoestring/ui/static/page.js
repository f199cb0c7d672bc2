// What every page shares. The server renders all HTML; this keeps it fresh, and keeps what was typed.
"use strict";

const REFRESH_MS = 1500;
const TYPING_MS = 1000;
const main = document.querySelector("main");
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Parts marked data-live are fetched again while <main> has data-waits. A new data-phase is a new page.
const received = new Map(all("[data-live]").map((part) => [part.id, part.innerHTML]));
let timer;
let newestRequest = 0;

function update(part, fresh) {
  if (received.get(part.id) === fresh.innerHTML || part.querySelector(":popover-open")) return;
  received.set(part.id, fresh.innerHTML);
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const scrolled = all("pre[id]", part).map((pre) => [pre.id, pre.scrollTop]);
  part.replaceChildren(...fresh.childNodes);
  for (const [id, top] of scrolled) document.getElementById(id)?.scrollTo(0, top);
  if (focused) document.getElementById(focused)?.focus();
}

async function refresh() {
  const request = ++newestRequest;
  let page;
  try {
    const response = await fetch(location.href, { headers: { "X-Refresh": "1" } });
    if (response.status === 404) return location.reload();
    if (response.ok) page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    // The server is gone, which the notice says.
  }
  if (request !== newestRequest) return;
  document.getElementById("offline").hidden = Boolean(page);
  if (!page) return refreshIn(3 * REFRESH_MS);
  const fresh = page.querySelector("main");
  if (fresh.dataset.phase !== main.dataset.phase) return location.reload();
  for (const part of all("[data-live]")) update(part, page.getElementById(part.id) ?? part.cloneNode(true));
  document.title = page.title;
  main.toggleAttribute("data-waits", "waits" in fresh.dataset);
  // A hidden tab only keeps its title fresh. One with a form rests, as its plans would displace another tab's.
  const rests = document.hidden && document.querySelector("[data-sync]");
  if ("waits" in main.dataset && !rests) refreshIn(document.hidden ? 10 * REFRESH_MS : REFRESH_MS);
}

function refreshIn(ms) {
  clearTimeout(timer);
  timer = setTimeout(refresh, ms);
}

if ("waits" in main.dataset) refreshIn(REFRESH_MS);
document.addEventListener("visibilitychange", () => document.hidden || !("waits" in main.dataset) || refreshIn(0));

// A form marked data-sync lives in the address, so Reload and Back keep it.
function sync(form, wait) {
  const isKept = ([name, value]) => value || form.elements[name].dataset?.hasDefault !== undefined;
  history.replaceState(null, "", `?${new URLSearchParams([...new FormData(form)].filter(isKept))}`);
  refreshIn(wait);
}

// Text in a field marked data-draft is kept in this tab until it is sent.
const draftKey = (field) => `draft ${location.pathname} ${field.id}`;
for (const field of all("[data-draft]")) field.value = sessionStorage.getItem(draftKey(field)) ?? field.value;
function forgetDrafts(form) {
  for (const field of all("[data-draft]", form)) sessionStorage.removeItem(draftKey(field));
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-draft]")) sessionStorage.setItem(draftKey(target), target.value);
  if (target.form?.matches("[data-sync]")) sync(target.form, target.type === "text" ? TYPING_MS : 0);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented) return;
  if (form.ariaBusy === "true") return event.preventDefault(); // a double click
  form.ariaBusy = "true";
  clearTimeout(timer);
  newestRequest++;
  forgetDrafts(form);
});

// Back may bring a page from memory, as it was when it was left.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
for (const form of all("form[data-sync][data-refused]")) sync(form, REFRESH_MS);

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// Ctrl-Enter sends a form from its text box. Enter in a setting only checks it, and starts no hours of work.
document.addEventListener("keydown", (event) => {
  const { key, ctrlKey, metaKey, target } = event;
  if (key !== "Enter") return;
  if ((ctrlKey || metaKey) && target.matches("textarea")) target.form.requestSubmit();
  if (target.matches("[data-sync] input")) {
    event.preventDefault();
    sync(target.form, 0);
  }
});

// Files are sent as soon as they are chosen, or dropped anywhere on the page.
for (const zone of all(".drop")) {
  const input = zone.querySelector("input");
  const send = () => {
    const isTooLarge = [...input.files].reduce((sum, file) => sum + file.size + 1000, 0) > Number(zone.dataset.limit);
    input.form.querySelector("[data-too-large]").hidden = !isTooLarge;
    if (isTooLarge) input.value = "";
    else if (input.files.length) input.form.requestSubmit();
  };
  input.addEventListener("change", send);
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    zone.classList.add("over");
  });
  document.addEventListener("dragleave", () => zone.classList.remove("over"));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    input.files = event.dataTransfer.files;
    send();
  });
}

all("[popover][data-open]")[0]?.showPopover();
document.querySelector("[aria-invalid=true]")?.focus();
