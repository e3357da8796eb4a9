
// Keeps a served page up to date, and sends the user's edits. The server renders all HTML, and escapes the users' text.
// The password is the one that Prefect's UI has stored. It travels in a header, which no other site can send for us.
const trouble = document.getElementById("trouble");
let edits = Promise.resolve();  // they are sent one after another, in the user's order
let waitingEdits = 0;
let newestRefresh = 0;
let isTroubleOfRefresh = false;

function showTrouble(place, text) {
  place.textContent = text;
  place.hidden = !text;
}

// Returns the server's answer. Otherwise it throws an error with the server's message, and any other fields of it.
async function ask(url, options = {}) {
  const password = localStorage.getItem("prefect-password");
  const headers = {...options.headers, ...(password && {Authorization: `Basic ${password}`})};
  const response = await fetch(url, {...options, headers}).catch(() => null);
  if (response?.ok) return response;
  if (!response) throw {error: "The server does not answer."};
  if (response.status === 401) throw {error: "Log in to Prefect's UI in another tab.", needsLogin: true};
  throw await response.json().catch(() => ({error: `The server answered ${response.status}.`}));
}

async function refresh() {
  const number = ++newestRefresh;
  const known = [...document.querySelectorAll("[data-digest]")].map(part => part.dataset.digest);
  try {
    const response = await ask(location.pathname + location.search, {headers: {"X-Known-Parts": known.join()}});
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (number !== newestRefresh) return;
    document.title = page.title;
    for (const name of ["header", "main"]) update(document.querySelector(name), page.querySelector(name));
    startPlayers();
    if (isTroubleOfRefresh) showTrouble(trouble, "");
    isTroubleOfRefresh = false;
  } catch (failure) {
    const login = document.getElementById("login");
    if (login && failure.needsLogin) return login.hidden = false;
    showTrouble(trouble, `This page is not up to date. ${failure.error ?? failure}`);
    isTroubleOfRefresh = true;
  }
}

async function keepRefreshing() {
  const started = performance.now();
  if (!document.hidden) await refresh();
  setTimeout(keepRefreshing, Math.min(15000, Math.max(2000, 5 * (performance.now() - started))));
}

// Changes only what differs, so that videos play on, and the focus and unsaved text stay.
function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  if (shown.matches("[data-own], .controls, form")) return;
  if (fresh.dataset.digest && fresh.dataset.digest === shown.dataset.digest) return;
  if (shown.matches("textarea")) {
    const hasChanged = shown.defaultValue !== fresh.defaultValue;
    if (hasChanged && !shown.matches(".unsaved")) shown.value = shown.defaultValue = fresh.defaultValue;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name); else shown.setAttribute(name, value);
  }
  updateChildren(shown, fresh);
}

function updateChildren(shown, fresh) {
  const kindOf = node => `${node.nodeName} ${node.id || node.classList?.[0]}`;
  const spare = [...shown.childNodes];
  const children = [...fresh.childNodes].map(node => {
    const index = spare.findIndex(other => kindOf(other) === kindOf(node));
    if (index < 0) return node;
    const [kept] = spare.splice(index, 1);
    update(kept, node);
    return kept;
  });
  spare.filter(node => !node.querySelector?.(".unsaved")).forEach(node => node.remove());
  let next = shown.firstChild;
  for (const child of children) {
    while (spare.includes(next)) next = next.nextSibling;
    if (child === next) next = next.nextSibling; else shown.insertBefore(child, next);
  }
}

// Sends an edit. A failure is shown at `place`, and stays until the next edit there.
function send(url, body, place, onAnswer = () => {}) {
  const options = {method: "POST", headers: {"Content-Type": "application/json"}};
  const sent = edits = edits.then(async () => {
    try {
      const response = await ask(url, {...options, body: JSON.stringify(body())});
      newestRefresh++;  // a page that is on its way is from before the edit
      showTrouble(place, "");
      onAnswer(await response.json());
    } catch (failure) {
      showTrouble(place, `Not saved. ${failure.error}`);
      onAnswer(failure);
    }
    if (edits === sent) refresh();
    waitingEdits--;
  });
  waitingEdits++;
}

const problemOf = card => card.querySelector("[data-own]");
const markUnsaved = box => box.classList.toggle("unsaved", box.value !== box.defaultValue);

function setKeep(card, keep) {
  if (problemOf(card)) send(card.dataset.clip, () => ({keep}), problemOf(card));
}

// A box's `defaultValue` is the caption that the user started from. The server refuses to replace any other.
function saveCaption(card) {
  const box = card.querySelector("textarea");
  const caption = box.value;
  card.focus();
  if (!box.matches(".unsaved")) return;
  send(card.dataset.clip, () => ({caption, seen: box.defaultValue}), problemOf(card), answer => {
    const typed = box.value;
    box.defaultValue = answer.error ? answer.caption ?? box.defaultValue : caption;
    box.value = typed;
    markUnsaved(box);
  });
}

function cancelCaption(card) {
  const box = card.querySelector("textarea");
  box.value = box.defaultValue;
  markUnsaved(box);
  showTrouble(problemOf(card), "");
  card.parentElement.dataset.digest = "";  // it may have missed a new caption
  card.focus();
  refresh();
}

document.addEventListener("input", ({target}) => target.matches("textarea") && markUnsaved(target));

document.addEventListener("click", ({target}) => {
  const card = target.closest(".judged");
  if (target.matches("[data-keep]")) setKeep(card, target.dataset.keep === "true");
  if (target.matches("[data-save]")) saveCaption(card);
  if (target.matches("[data-cancel]")) cancelCaption(card);
  if (target.matches("[data-post]")) send(target.dataset.post, () => JSON.parse(target.dataset.body), trouble);
});

document.addEventListener("submit", event => {
  event.preventDefault();
  const body = () => Object.fromEntries(new FormData(event.target));
  send(event.target.action, body, trouble, answer => answer.url && edits.then(() => location.assign(answer.url)));
});

document.addEventListener("keydown", event => {
  const cards = [...document.querySelectorAll(".judged")];
  if (!cards.length || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const card = event.target.closest(".judged");
  const move = offset => (card ? cards[cards.indexOf(card) + offset] : cards[0])?.focus();
  const judge = keep => {
    if (card && !event.repeat) setKeep(card, keep);
    if (!event.repeat) move(1);
  };
  const follow = relation => edits.then(() => document.querySelector(`a[rel=${relation}]`)?.click());
  const inBox = {enter: !event.shiftKey && (() => saveCaption(card)), escape: () => cancelCaption(card)};
  const onSheet = {
    arrowright: () => move(1),
    arrowleft: () => move(-1),
    k: () => judge(true),
    d: () => judge(false),
    e: () => card?.querySelector("textarea")?.focus(),
    n: () => follow("next"),
    p: () => follow("prev"),
  };
  const action = (event.target.matches("textarea") ? inBox : onSheet)[event.key.toLowerCase()];
  if (!action) return;
  event.preventDefault();
  action();
});

window.addEventListener("beforeunload", event => {
  if (waitingEdits || document.querySelector(".unsaved")) event.preventDefault();
});

keepRefreshing();
