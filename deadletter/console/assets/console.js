// Every page works without this script. It adds keys and smooth progress.
"use strict";

function move(by) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const row = document.activeElement.closest("li, tr");
  const at = rows.findIndex((link) => row?.contains(link));
  rows[at < 0 ? 0 : at + by]?.focus();
}

const keys = new Map([
  ["j", () => move(1)],
  ["k", () => move(-1)],
  ["u", () => document.querySelector(".top nav a:nth-last-child(2)")?.click()],
  ["/", () => document.querySelector("[name=find]")?.focus()],
  ["Escape", () => document.querySelector("[data-cancel]")?.click()],
]);

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input, textarea");
  if (typing || event.ctrlKey || event.metaKey || event.altKey || !keys.has(event.key)) return;
  event.preventDefault();
  keys.get(event.key)();
});

// Reading a long queue takes seconds, during which the old page stays up.
document.addEventListener("click", (event) => {
  const plain = !event.ctrlKey && !event.metaKey && !event.shiftKey;
  if (plain && event.target.closest("a[href^='?']:not([download])")) document.body.classList.add("loading");
});
document.addEventListener("submit", () => document.body.classList.add("loading"));
window.addEventListener("pageshow", () => document.body.classList.remove("loading"));

// Only the figures are swapped while a change runs, so that Stop keeps its focus.
async function follow() {
  const job = document.getElementById("job");
  if (job?.dataset.ended !== "false") return;
  try {
    const response = await fetch(location.href);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (page.getElementById("job")?.dataset.ended !== "false") {
      document.querySelector("main").replaceWith(page.querySelector("main"));
      document.getElementById("back")?.focus();
      return;
    }
    document.getElementById("progress").replaceChildren(...page.getElementById("progress").childNodes);
  } catch {
    job.querySelector("h1 .badge").textContent = "no answer from the console";
  }
  setTimeout(follow, 400);
}
follow();
