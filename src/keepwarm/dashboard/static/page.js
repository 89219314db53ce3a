// The URL holds the filters. The server renders each view, and escapes every name in it.
import { drawCharts, dropCharts } from "./charts.js";
import { NAMES, onFilter, showFilters, showPeriod } from "./filters.js";
import { arrive, leave, placeIn, returnTo, steadily } from "./place.js";

const POLL_MS = 2000;
const STALE_MS = 60_000; // "the last hour" moves on, and entries expire, with no new call
const [filters, unlock, trouble, views, live, overview, calls] =
  ["filters", "unlock", "trouble", "views", "live", "overview", "calls"].map((id) => document.getElementById(id));
const POSITION = ["search", "list", "page", "cause", "place", "kind", "within", "call", "show", "row"];
const shownHtml = new WeakMap();
let round = new AbortController();
let timer;
let whenLoaded;
let seen = null; // the ledger's version when every view last loaded, and the time

// A link's token dies with its server, so every tab may have it, and a bookmark opens. It is shared
// only once the server has accepted it. One that is typed in may be the proxy's too, and stays in its tab.
let offered = null;
const tokenIn = (link) => link.match(/#token=([\w-]*)/)?.[1] ?? null;

function takeTokenFromLink() {
  if (tokenIn(location.hash) === null) return;
  offered = tokenIn(location.hash);
  history.replaceState(history.state, "", location.pathname + location.search);
}

function shareOfferedToken() {
  if (offered === null) return;
  localStorage.setItem("token", offered);
  sessionStorage.removeItem("token");
  offered = null;
}

function whyLocked() {
  if (offered === null && sessionStorage.getItem("token")) return "That token is wrong.";
  if (offered === null && !localStorage.getItem("token")) return "";
  return "That link is out of date. The dashboard prints a new one each time it starts.";
}

async function get(path, signal) {
  const token = offered ?? sessionStorage.getItem("token") ?? localStorage.getItem("token");
  const reply = await fetch(path, { signal, headers: token ? { "x-keepwarm-token": token } : {} });
  const text = await reply.text();
  if (!reply.ok) throw Object.assign(new Error(text), { status: reply.status });
  return text;
}

// Replaces a view, and keeps what the reader has opened, scrolled to or focused.
function show(section, html) {
  if (shownHtml.get(section) === html) return;
  shownHtml.set(section, html);
  steadily(views, () => {
    const place = placeIn(section);
    dropCharts(section);
    section.innerHTML = html;
    returnTo(place, section);
  });
  for (const name of NAMES) {
    const links = [...section.querySelectorAll(`[data-${name}]`)];
    const list = document.getElementById(`${name}-names`);
    const known = new Set([...list.options].map((option) => option.value));
    list.append(...links.map((link) => link.dataset[name]).filter((text) => !known.has(text))
      .map((text) => new Option("", text)));
  }
  return drawCharts(section);
}

function pageName() {
  const query = new URLSearchParams(location.search);
  if (query.get("session") && (query.get("call") || query.get("cause"))) return "miss";
  const first = ["session", "list", "search", "cause"].find((name) => query.get(name));
  return first === "list" ? query.get(first) : (first ?? "overview");
}

async function load(section, signal) {
  const wanted = section.dataset.on.split(" ").includes(pageName());
  const html = wanted ? await get(`views/${section.id}${location.search}`, signal) : "";
  signal.throwIfAborted();
  section.ariaBusy = null;
  await show(section, html);
}

function tell(error) {
  const locked = error?.status === 401;
  const wasLocked = !unlock.hidden;
  unlock.hidden = !locked;
  filters.hidden = views.hidden = locked;
  if (locked && !wasLocked) unlock.elements.token.focus();
  let message = error?.message ?? "";
  if (locked) message = whyLocked();
  else if (error && !error.status) message = "The dashboard's server does not answer, so these figures may be old.";
  if (trouble.textContent !== message) trouble.textContent = message;
  trouble.hidden = !message;
}

// One round at a time. With nothing new in the ledger, a round is one small request.
async function refresh() {
  clearTimeout(timer);
  round.abort();
  const { signal } = (round = new AbortController());
  const started = Date.now();
  let failure;
  try {
    const version = await get("version", signal);
    shareOfferedToken();
    if (seen?.version !== version || started - seen.at > STALE_MS) {
      const days = await get(`period${location.search}`, signal);
      showPeriod(JSON.parse(days));
      const results = await Promise.allSettled([...views.children].map((view) => load(view, signal)));
      const failed = results.find((result) => result.status === "rejected");
      if (failed) throw failed.reason;
      signal.throwIfAborted();
      seen = { version, at: started };
    }
  } catch (error) {
    failure = error;
  }
  if (signal.aborted) return;
  // What belongs to other filters must not stand under these.
  for (const view of views.querySelectorAll("[aria-busy]")) {
    view.ariaBusy = null;
    show(view, "");
  }
  tell(failure);
  whenLoaded?.();
  whenLoaded = null;
  views.dataset.loaded = location.search;
  if ([400, 401].includes(failure?.status)) return;
  // A large ledger is asked less often, so that a page left open does not keep it busy.
  timer = setTimeout(poll, Math.max(POLL_MS, 4 * (Date.now() - started)));
}

function poll() {
  if (live.checked && !document.hidden) refresh();
}

// Brings the chosen call's row to the middle of its table.
function showChosenRow() {
  const row = views.querySelector("tr[aria-current]");
  if (!row) return;
  const frame = row.closest(".scroll");
  frame.scrollTop += row.getBoundingClientRect().top - frame.getBoundingClientRect().top - frame.clientHeight / 2;
}

// `opened` runs once the views have loaded, unless the reader is returning to a place of their own.
function followUrl(opened) {
  leave(views);
  takeTokenFromLink();
  const query = new URLSearchParams(location.search);
  showFilters(query);
  overview.hidden = ["overview", "session"].includes(pageName());
  for (const name of POSITION) query.delete(name);
  overview.setAttribute("href", `?${query}`);
  for (const view of views.children) view.ariaBusy = "true";
  delete views.dataset.loaded;
  seen = null;
  whenLoaded = () => {
    if (arrive(views)) return;
    showChosenRow();
    if (opened) opened();
    else if (pageName() === "miss") calls.scrollIntoView();
  };
  refresh();
}

function go(search, opened) {
  leave(views);
  history.pushState(null, "", location.pathname + search.replace(/^\?$/, ""));
  followUrl(opened);
}

onFilter(go);
unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  const typed = unlock.elements.token.value.trim();
  offered = tokenIn(typed);
  if (offered === null) sessionStorage.setItem("token", typed);
  unlock.reset();
  followUrl();
});
document.addEventListener("click", (event) => {
  const link = event.target.closest('a[href^="?"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  const address = link.getAttribute("href");
  if ("stay" in link.dataset) return go(address, () => document.activeElement.scrollIntoView({ block: "nearest" }));
  const [from, to] = [location.search, address].map((search) => new URLSearchParams(search));
  const opensCalls = to.get("session") && (to.get("session") !== from.get("session") || to.get("call") || to.get("cause"));
  go(address, () => {
    if (!opensCalls || document.activeElement !== views) return;
    calls.focus({ preventScroll: true });
    calls.scrollIntoView();
  });
  views.focus({ preventScroll: true });
  scrollTo(0, 0);
});
live.addEventListener("change", poll);
document.addEventListener("visibilitychange", poll);
addEventListener("popstate", () => followUrl());
addEventListener("pagehide", () => leave(views));
addEventListener("pageshow", ({ persisted }) => persisted && followUrl());
addEventListener("storage", () => { // another tab has opened a new link
  offered = null;
  sessionStorage.removeItem("token");
  followUrl();
});
followUrl();
