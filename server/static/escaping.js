/** Renders untrusted text and JSON so that a person sees every character, in its stored order. */

import { createElement } from "./views.js";

// clients/reports/approvals.py escapes the same characters.
const INVISIBLE = /(?! )[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]/u;
const ASCII_LETTER = /(?<!\\)[A-Za-z]/; // Not the letter of an escape such as \n.
const GREEK_OR_CYRILLIC = /[\u0370-\u052f]/;

function createCodePointMark(character) {
  const hex = character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return createElement("mark", "", `<U+${hex}>`);
}

/**
 * Returns `text` with each invisible character replaced by its code point. A Greek or Cyrillic letter in a word with
 * ASCII letters is replaced too, as it may imitate one. Right-to-left text cannot reorder what is around the element.
 */
export function createEscapedText(text) {
  const element = Object.assign(createElement("bdi", ""), { dir: "ltr" });
  let plainText = "";
  for (const [part] of text.matchAll(/\S+|\s+/g)) {
    const hasAsciiLetter = ASCII_LETTER.test(part);
    for (const character of part) {
      if (INVISIBLE.test(character) || (hasAsciiLetter && GREEK_OR_CYRILLIC.test(character))) {
        element.append(plainText, createCodePointMark(character));
        plainText = "";
      } else {
        plainText += character;
      }
    }
  }
  element.append(plainText);
  return element;
}

function appendJson(parent, value, indent) {
  if (typeof value === "string") {
    parent.append(createEscapedText(JSON.stringify(value)));
  } else if (typeof value !== "object" || value === null) {
    parent.append(String(value));
  } else if (value instanceof LargeNumber) {
    parent.append(value.source);
  } else {
    const isArray = Array.isArray(value);
    const entries = Object.entries(value);
    parent.append(isArray ? "[" : "{");
    entries.forEach(([name, item], index) => {
      parent.append(`${index ? "," : ""}\n${indent}  `);
      if (!isArray) parent.append(createEscapedText(JSON.stringify(name)), ": ");
      appendJson(parent, item, `${indent}  `);
    });
    parent.append(entries.length ? `\n${indent}` : "", isArray ? "]" : "}");
  }
}

/** Returns `value` as indented JSON, whole. */
export function createJsonView(value) {
  const element = createElement("pre", "json");
  appendJson(element, value, "");
  return element;
}

/** A JSON number that a JavaScript number would round, such as a long id. */
class LargeNumber {
  constructor(source) {
    this.source = source;
  }
}

/** A reviver for `JSON.parse` that keeps the digits of large numbers, for `createJsonView`. */
export function keepLargeNumbers(name, value, context) {
  if (typeof value !== "number" || Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
  return new LargeNumber(context?.source ?? `${value} (rounded by this browser)`);
}
