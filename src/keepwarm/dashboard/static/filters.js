// The form that shows the URL's filters, and changes them.
const form = document.getElementById("filters");
const { range, since, until } = form.elements;
export const NAMES = ["model", "session", "tenant", "label", "site"];
const PAGING = ["page", "row"];
const IN_SESSION = ["within", "call", "show"];
// What a change of each field makes meaningless, beside the paging.
const OUTDATED = {
  range: ["until"],
  session: [...IN_SESSION, "search", "list"],
  search: [...IN_SESSION, "session", "list", "cause", "place", "kind"],
};
const applied = new Map(); // each date as the URL has it
let typed = null; // the field's value before the key that is now down

function showDates() {
  const custom = range.value === "custom";
  since.parentNode.hidden = !custom && !range.value;
  until.parentNode.hidden = !custom;
}

export function showFilters(query) {
  for (const name of [...NAMES, "search"]) {
    const [field, text] = [form.elements[name], query.get(name) ?? ""];
    if (field.value !== text) field.value = text;
  }
  range.value = query.get("since") ?? "";
  const editing = document.activeElement.type === "date";
  if (range.selectedIndex < 0 || query.get("until") || editing) range.value = "custom";
  showDates();
  document.getElementById("clear").hidden = !query.size;
}

// A date that has not changed is left alone, since the reader may be halfway through typing another.
export function showPeriod(days) {
  for (const field of [since, until]) {
    const day = days[field.name] ?? "";
    if (applied.get(field) !== day) field.value = day;
    applied.set(field, day);
  }
}

export function onFilter(go) {
  function apply({ name, value }) {
    const query = new URLSearchParams(location.search);
    for (const key of [...PAGING, ...(OUTDATED[name] ?? [])]) query.delete(key);
    const key = name === "range" ? "since" : name;
    if (value) query.set(key, value);
    else query.delete(key);
    go(`?${query}`);
  }

  // A browser reports a date at each key: the year 2026 passes through 0002, 0020 and 0202.
  const hasShortYear = (day) => day.startsWith("0");
  function applyDate(field) {
    if (field.validity.badInput || hasShortYear(field.value) || field.value === applied.get(field)) return;
    applied.set(field, field.value);
    apply(field);
  }

  form.addEventListener("change", ({ target }) => {
    if (target.type === "date") {
      if (typed === null || hasShortYear(typed)) applyDate(target);
    } else if (target === range && range.value === "custom") showDates();
    else apply(target);
  });
  for (const field of [since, until]) {
    field.addEventListener("keydown", ({ key }) => (key === "Enter" ? applyDate(field) : (typed = field.value)));
    field.addEventListener("keyup", () => (typed = null));
    field.addEventListener("blur", () => {
      typed = null;
      applyDate(field);
    });
  }
  form.addEventListener("submit", (event) => event.preventDefault());
}
