
// Keeps, drops and captions the clips of the served contact sheet, by mouse and by keyboard.
const problemOf = card => card.querySelector("[role=alert]");
const markUnsaved = box => box.classList.toggle("unsaved", box.value !== box.defaultValue);

function setKeep(card, keep) {
  if (problemOf(card)) send(card.dataset.clip, () => ({keep}), problemOf(card));
}

// A box's `defaultValue` is the caption that the user started from. The server refuses to replace any other.
async function saveCaption(card) {
  const box = card.querySelector("textarea");
  const caption = box.value;
  card.focus();
  if (!box.matches(".unsaved")) return;
  const answer = await send(card.dataset.clip, () => ({caption, seen: box.defaultValue}), problemOf(card));
  box.defaultValue = answer.error ? answer.caption ?? box.defaultValue : caption;
  markUnsaved(box);
}

function cancelCaption(card) {
  const box = card.querySelector("textarea");
  box.value = box.defaultValue;
  markUnsaved(box);
  showMessage(problemOf(card), "");
  card.focus();
  refresh();
}

document.addEventListener("input", ({target}) => {
  if (target.matches("textarea")) markUnsaved(target);
});

document.addEventListener("click", ({target}) => {
  const card = target.closest(".judged");
  if (target.matches("[data-keep]")) setKeep(card, target.dataset.keep === "true");
  if (target.matches("[data-save]")) saveCaption(card);
  if (target.matches("[data-cancel]")) cancelCaption(card);
});

document.addEventListener("keydown", event => {
  const cards = [...document.querySelectorAll(".judged")];
  if (!cards.length || event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const card = event.target.closest(".judged");
  const move = offset => (card ? cards[cards.indexOf(card) + offset] : cards[0])?.focus();
  const judge = keep => {
    if (!card || event.repeat) return;
    setKeep(card, keep);
    move(1);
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
