"use strict";
// Sorts and filters the table. The model's names reach this script only as the text of cells.
const PAGE = 200; // Rows shown at first, since laying out thousands would slow each keystroke.
const [body, filter, status, more] = ["tbody", "input", "output", "#more"].map((s) => document.querySelector(s));
const headings = [...document.querySelectorAll("th")];
const rows = [...body.rows].map((element) => {
  const cells = [...element.cells].map((cell) => cell.textContent);
  return { element, cells, text: cells.join(" ").toLowerCase() };
});
let order = rows;

function show(limit = PAGE) {
  const words = filter.value.toLowerCase().split(/\s+/);
  const matching = order.filter((row) => words.every((word) => row.text.includes(word)));
  body.replaceChildren(...matching.slice(0, limit).map((row) => row.element));
  status.value = `${matching.length.toLocaleString("en")} of ${rows.length.toLocaleString("en")} match`;
  more.hidden = matching.length <= limit;
  more.textContent = `Show the other ${(matching.length - limit).toLocaleString("en")}`;
}

// NaN counts as the largest of all.
const size = (text) => (text === "NaN" ? Infinity : text === "inf" ? Number.MAX_VALUE : Number(text));
const byNumber = (a, b) => (size(a) > size(b)) - (size(a) < size(b));
const byText = new Intl.Collator("en", { numeric: true }).compare;

headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    const numeric = heading.classList.contains("number");
    const before = heading.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric && column > 0; // The largest errors first.
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    order = [...rows].sort((first, second) => {
      const [a, b] = [first.cells[column], second.cells[column]];
      // Empty cells stay last in both directions.
      return a && b ? (numeric ? byNumber : byText)(a, b) * (descending ? -1 : 1) : !a - !b;
    });
    show();
  });
});
filter.addEventListener("input", () => show());
more.addEventListener("click", () => show(Infinity));

// A point leads to its row, and a row to its finding.
document.addEventListener("click", ({ target }) => {
  if (target.matches("circle[data-row]")) {
    const row = rows[target.dataset.row];
    filter.value = "";
    show(order.indexOf(row) + PAGE);
    row.element.tabIndex = -1;
    row.element.focus();
  } else if (target.matches("td a")) {
    const finding = document.querySelector(target.hash);
    finding.open = (finding.closest(".group") ?? finding).open = true;
  }
});
show();
