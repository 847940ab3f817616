/** Functions that create the page's DOM elements. */

export const formatNumber = (value) => (value === null ? "withheld" : value.toFixed(2));
export const formatTime = (unixSeconds) => new Date(1000 * unixSeconds).toLocaleString();

/** `children` are appended as nodes or as text, and never parsed as markup. */
export function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

export const createParagraph = (...children) => createElement("p", "", ...children);
export const createErrorMessage = (error) => createElement("p", "error", error.message);
export const createBadge = (label, className = label) => createElement("span", `badge ${className}`, label);
export const createHeadline = (className, label, text) => createParagraph(createBadge(label, className), text);

/** The link opens another tab, so that a reply that is streaming is not aborted. */
export const createLink = (text, href) => Object.assign(createElement("a", "", text), { href, target: "_blank" });

export function createButton(text, onClick, className = "link") {
  return Object.assign(createElement("button", className, text), { type: "button", onclick: onClick });
}

export function createTable(titles, rows) {
  const createCell = (content, columnIndex) => {
    const cell = createElement("td", "", content);
    cell.dataset.title = titles[columnIndex]; // The narrow layout shows it before the cell's content.
    return cell;
  };
  const headerRow = createElement("tr", "head", ...titles.map((title) => createElement("th", "", title)));
  const bodyRows = rows.map((cells) => createElement("tr", "", ...cells.map(createCell)));
  return createElement("table", "", headerRow, ...bodyRows);
}

/** `rows` are [label, value] pairs. The lowest value's bar is 8% wide, and the highest value's 100%. */
export function createBarChart(rows) {
  const values = rows.map(([, value]) => value);
  const minValue = Math.min(...values);
  const maxValue = Math.max(...values);
  const cells = rows.flatMap(([label, value]) => {
    const bar = createElement("div", value === maxValue ? "bar highest" : "bar");
    bar.style.width = `${8 + (92 * (value - minValue)) / (maxValue - minValue || 1)}%`;
    return [createElement("span", "", label), createElement("div", "", bar), createElement("span", "", formatNumber(value))];
  });
  return createElement("div", "bars", ...cells);
}

export function createReceiptDetails(receipt) {
  const summary = createElement("summary", "", "The signed receipt");
  return createElement("details", "", summary, createElement("pre", "", JSON.stringify(receipt, null, 2)));
}
