// Choosing runs in their list, to compare them. Without this script the form works too.
const choice = document.getElementById("choice");
const compare = document.getElementById("compare");
const boxes = () => [...choice.querySelectorAll("[name=run]")];

function showCount() {
  const count = boxes().filter((box) => box.checked).length;
  const most = Number(compare.dataset.most);
  compare.disabled = count < 2 || count > most;
  if (count > most) compare.textContent = `Choose up to ${most}`;
  else compare.textContent = count < 2 ? "Choose runs to compare" : `Compare ${count} runs`;
  const all = document.getElementById("all");
  if (!all) return;
  all.checked = count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
}

choice.addEventListener("change", ({ target }) => {
  if (target.id === "all") boxes().forEach((box) => (box.checked = target.checked));
  showCount();
});
addEventListener("updated", showCount);
addEventListener("pageshow", () => setTimeout(showCount)); // a browser restores the ticks after this event
showCount();
