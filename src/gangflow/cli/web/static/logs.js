// Says when a live log has stopped following, and lets an attempt choose the rank that it is opened on.
const logs = document.getElementById("lines").closest("section");

// live.js leaves the lines alone while they are scrolled, or text in them is selected.
function notePause() {
  const lines = document.getElementById("lines");
  const selection = getSelection();
  const isPaused = lines.scrollTop !== 0 || (!selection.isCollapsed && selection.containsNode(lines, true));
  logs.classList.toggle("is-paused", isPaused);
  // "Earlier" must lead on from the lines that are shown.
  document.getElementById("more").toggleAttribute("data-live", !isPaused);
}

logs.addEventListener("scroll", notePause, { capture: true });
document.addEventListener("selectionchange", notePause);

logs.addEventListener("click", (event) => {
  const lines = event.target.closest(".tail .paused a")?.closest("#lines");
  if (!lines) return;
  event.preventDefault();
  getSelection().removeAllRanges();
  lines.scrollTop = 0;
});

// A rank that the user has not chosen is left out, so that another attempt opens on the one that it blames.
logs.addEventListener("formdata", ({ target, formData }) => {
  const { rank } = target.elements;
  const wasChosen = new URLSearchParams(location.search).has("rank");
  if (rank && !wasChosen && rank.value === rank.defaultValue) formData.delete("rank");
}, { capture: true });
