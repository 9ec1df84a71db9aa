"use strict";
const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function load(address) {
  try {
    const response = await fetch(address);
    byId("offline").hidden = response.status !== 403;
    return new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    byId("offline").hidden = false;
    return null;
  }
}

// Replace a region, keeping what its reader has opened, chosen, scrolled and focused.
function renew(region, fresh) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const controls = "a, button, input, summary, [tabindex]";
  const active = document.activeElement;
  const focused = all(region, controls).indexOf(active);
  const open = all(region, "details").map((each) => each.open);
  const chosen = all(region, "input:checked").map((each) => each.id);
  const scrolled = all(region, ".scroll").map((each) => each.scrollLeft);
  region.replaceChildren(...fresh.childNodes);
  all(region, "details").forEach((each, index) => (each.open = open[index]));
  all(region, ".scroll").forEach((each, index) => (each.scrollLeft = scrolled[index]));
  for (const id of chosen) byId(id)?.click();
  if (focused >= 0) (byId(active.id) ?? all(region, controls)[focused])?.focus({ preventScroll: true });
}

function inUse(region) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && region.contains(selection.anchorNode);
  return selected || region.querySelector("input[type=number]:focus");
}

// Ask for a page again and again, and less often the longer it takes.
async function follow(address, regions) {
  const shown = new Map(regions.map((region) => [region, region.innerHTML]));
  for (let took = 0; shown.size; ) {
    await pause(Math.max(1000, 5 * took));
    if (document.hidden) continue;
    const began = performance.now();
    const page = await load(address || location.href);
    for (const [region, html] of page ? shown : []) {
      const fresh = page.getElementById(region.id);
      if (!fresh && page.getElementById("main")) return location.reload(); // erased, or damaged
      if (!fresh || inUse(region)) continue;
      if (fresh.innerHTML !== html) {
        shown.set(region, fresh.innerHTML);
        renew(region, fresh);
      }
      if (!("live" in fresh.dataset)) shown.delete(region);
    }
    took = performance.now() - began;
  }
}

// A served page asks for the keys at a position, one request at a time.
function slideByAsking(slider) {
  let busy = false;
  return async () => {
    if (busy) return;
    busy = true;
    for (let asked; asked !== slider.value; ) {
      asked = slider.value;
      const address = `?${new URLSearchParams(new FormData(slider.form))}`;
      const page = await load(address);
      if (!page) break;
      if (!page.getElementById("keys")) return location.assign(address);
      for (const id of ["keys", "caption"]) renew(byId(id), page.getElementById(id));
      slider.max = page.getElementById("position").max;
      history.replaceState(null, "", address);
    }
    busy = false;
  };
}

// A file holds each record's edits to the keys' lines, and applies them.
function slideByEdits(slider, records) {
  return () => {
    const lines = new Map();
    for (const [, edits] of records.slice(0, slider.value)) {
      for (const [name, start, count, added] of edits) {
        if (!lines.has(name)) lines.set(name, []);
        const text = lines.get(name);
        for (const line of added.concat(text.splice(start).slice(count))) text.push(line);
      }
    }
    const [caption, last] = records[slider.value - 1];
    byId("caption").textContent = caption;
    for (const card of byId("keys").children) {
      const name = JSON.parse(card.dataset.key);
      card.hidden = !lines.has(name);
      card.classList.toggle("changed", last.some((edit) => edit[0] === name));
      card.querySelector("pre").textContent = lines.get(name)?.join("\n") ?? "";
    }
  };
}

const regions = [...document.querySelectorAll("[data-live]")];
for (const address of new Set(regions.map((region) => region.dataset.live))) {
  follow(address, regions.filter((region) => region.dataset.live === address));
}

const slider = byId("position");
const edits = byId("edits");
slider?.addEventListener(
  "input",
  edits ? slideByEdits(slider, JSON.parse(edits.textContent)) : slideByAsking(slider),
);

addEventListener("hashchange", () => document.querySelector("details:target")?.setAttribute("open", ""));
