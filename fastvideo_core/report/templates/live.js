
// Keeps a served page up to date, and sends the user's edits. The server renders all HTML, and escapes the users' text.
const IN_USE = "textarea:focus, textarea.unsaved";
const trouble = document.getElementById("trouble");
const offline = document.getElementById("offline");
let edits = Promise.resolve();  // they are sent one after another, in the user's order
let waitingEdits = 0;
let newestRefresh = 0;

function showMessage(place, text) {
  place.textContent = text;
  place.hidden = !text;
}

// Returns the server's answer, or throws its refusal: an object with an `error`.
// The password is the one that Prefect's UI has stored. It travels in a header, which no other site can send for us.
// A cookie would also go to every other port of the host.
async function ask(url, headers, options = {}) {
  headers.Authorization = `Basic ${localStorage.getItem("prefect-password")}`;
  const response = await fetch(url, {headers, ...options}).catch(() => null);
  if (!response) throw {error: "The server does not answer."};
  if (response.ok) return response;
  if (response.status === 401) throw {error: "Log in to Prefect's UI in another tab.", needsLogin: true};
  throw await response.json().catch(() => ({error: `The server answered ${response.status}.`}));
}

// Asks for the page again. The server leaves out the content of each part whose digest we have.
async function refresh() {
  const number = ++newestRefresh;
  const digests = [...document.querySelectorAll("[data-digest]")].map(part => part.dataset.digest);
  try {
    const response = await ask(location.pathname + location.search, {"X-Known-Parts": digests.join()});
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (number !== newestRefresh) return;
    document.title = page.title;
    for (const name of ["header", "main"]) patch(document.querySelector(name), page.querySelector(name));
    startPlayers();
    showMessage(offline, "");
  } catch (failure) {
    const login = document.getElementById("login");
    if (login && failure.needsLogin) login.hidden = false;
    else showMessage(offline, `This page is not up to date. ${failure.error ?? failure}`);
  }
}

// Changes only what differs, so that videos play on, and the focus and unsaved text stay.
// The maintained PyPI packages that we found with htmx or idiomorph each require a whole web framework.
function patch(shown, fresh) {
  if (shown.matches(`[data-own], ${IN_USE}`)) return;
  if (fresh.dataset.digest && fresh.dataset.digest === shown.dataset.digest) return;
  for (const name of [...shown.getAttributeNames(), ...fresh.getAttributeNames()]) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  if (!holdsText(shown) && !holdsText(fresh)) patchChildren(shown, fresh);
  else if (shown.innerHTML !== fresh.innerHTML) shown.replaceChildren(...fresh.childNodes);
  if (shown.matches("textarea")) shown.value = shown.defaultValue;
  if (shown.dataset.digest && shown.querySelector(IN_USE)) shown.dataset.digest = "";  // it is not patched in full
}

function holdsText(element) {
  return element.matches("p") || [...element.childNodes].some(node => node.nodeValue?.trim());
}

// Each fresh child patches the first shown one of its kind. A child that stays is not moved, or it would lose the focus.
function patchChildren(shown, fresh) {
  const kindOf = element => `${element.tagName} ${element.id || element.classList[0]}`;
  const unmatched = [...shown.children];
  let previous = null;
  for (const child of [...fresh.children]) {
    const index = unmatched.findIndex(other => kindOf(other) === kindOf(child));
    const current = index < 0 ? child : unmatched.splice(index, 1)[0];
    if (index >= 0) patch(current, child);
    const isBefore = previous?.compareDocumentPosition(current) === Node.DOCUMENT_POSITION_PRECEDING;
    if (index < 0 || isBefore) shown.insertBefore(current, previous ? previous.nextSibling : shown.firstChild);
    previous = current;
  }
  unmatched.filter(child => !child.querySelector(".unsaved")).forEach(child => child.remove());
}

// Sends an edit, and gives its answer. A refusal is shown at `place`, and stays until the next edit there.
function send(url, makeBody, place) {
  waitingEdits++;
  document.body.classList.add("saving");
  edits = edits.then(async () => {
    const options = {method: "POST", body: JSON.stringify(makeBody())};
    const answer = await ask(url, {"Content-Type": "application/json"}, options)
      .then(response => response.json())
      .catch(failure => ({...failure, error: failure.error ?? `${failure}`}));
    newestRefresh++;  // a page that is on its way is from before the edit
    showMessage(place, answer.error ? `Not saved. ${answer.error}` : "");
    waitingEdits--;
    document.body.classList.toggle("saving", waitingEdits > 0);
    if (!waitingEdits) refresh();
    return answer;
  });
  return edits;
}

document.addEventListener("click", ({target}) => {
  if (target.matches("[data-post]")) send(target.dataset.post, () => JSON.parse(target.dataset.body), trouble);
});

document.addEventListener("submit", async event => {
  event.preventDefault();
  const answer = await send(event.target.action, () => Object.fromEntries(new FormData(event.target)), trouble);
  if (answer.url) location.assign(answer.url);
  else showMessage(trouble, answer.error);
});

window.addEventListener("beforeunload", event => {
  if (waitingEdits || document.querySelector(".unsaved, .judged [role=alert]:not([hidden])")) event.preventDefault();
});

async function keepRefreshing() {
  const started = performance.now();
  if (!document.hidden) await refresh();
  const pause = 5 * (performance.now() - started);  // a slow page is asked for less often
  setTimeout(keepRefreshing, Math.min(15000, Math.max(2000, pause)));
}

keepRefreshing();
