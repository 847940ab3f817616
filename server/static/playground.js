/** The page's entry point: connects to the server, and binds each section's form to its handler. */

import { Conversation } from "./conversation.js";
import { describeDigests, describeJudges, explainAnswer, explainRevision } from "./explain.js";
import { loadDecisions, loadRetainedTexts } from "./log.js";
import { fetchJson, fetchStream } from "./server.js";
import { createElement, createErrorMessage, createParagraph, createTable, formatNumber } from "./views.js";

const ARM_MAX_TOKENS = 16;
const CONNECT_TIMEOUT_MS = 10_000;
const RECONNECT_DELAY_MS = 2000;
const AUDIT_KEY_HINT = "The server's start-up message says where that key is.";
const HOST_KIND_BY_SECTION = { "#chat": "answer", "#answer": "answer", "#revise": "revise" };
const ANSWER_SECTIONS = ["#chat", "#answer"];
const AUDITOR_SECTIONS = ["#log", "#kept"];

const $ = (selector) => document.querySelector(selector);
const getSelectedHost = (section) => serverInfo.hosts.find((host) => host.name === $(`${section} h2 select`).value);
const hasBankingScreen = (host) => host.screens.some((screen) => screen.name === "banking");
const hasContentJudges = ({ screens, patterns, guards }) => screens.length + patterns.length + guards.length > 0;
let serverInfo = null;
let connectAbortController = new AbortController();
let reconnectTimer;

async function connectToServer() {
  clearTimeout(reconnectTimer);
  connectAbortController.abort();
  connectAbortController = new AbortController();
  const { signal } = connectAbortController;
  const hasKey = $("#key").value.trim() !== "";
  try {
    serverInfo = await fetchJson("info", { signal: AbortSignal.any([signal, AbortSignal.timeout(CONNECT_TIMEOUT_MS)]) });
  } catch (error) {
    if (!signal.aborted) handleConnectError(error, hasKey);
    return;
  }
  const isAuditor = serverInfo.view === "auditor";
  $("#status").textContent = hasKey && !isAuditor ? `This is not the audit key, so you have a caller's view. ${AUDIT_KEY_HINT}` : "";
  $("#view").textContent = `${serverInfo.view}'s view`;
  fillHostSelectors();
  showSelectedHosts();
  for (const section of AUDITOR_SECTIONS) $(section).hidden = !isAuditor;
  refreshAuditorSections();
}

function handleConnectError(error, hasKey) {
  $("#view").textContent = "not connected";
  if (["unauthorized", "monitor_only"].includes(error.code)) {
    $("#status").textContent = hasKey ? "The server does not accept this key." : "This server needs a key. Ask its operator for one.";
    return;
  }
  $("#status").textContent = error.message;
  reconnectTimer = setTimeout(connectToServer, RECONNECT_DELAY_MS);
}

function fillHostSelectors() {
  for (const [section, kind] of Object.entries(HOST_KIND_BY_SECTION)) {
    const hosts = serverInfo.hosts.filter((host) => host.kind === kind);
    const select = $(`${section} h2 select`);
    // The chat defaults to a host whose judges read conversations.
    const defaultHost = section === "#chat" ? hosts.find((host) => hasContentJudges(host) || host.tool_rules) : null;
    const selectedName = select.value || defaultHost?.name;
    select.replaceChildren(...hosts.map(({ name, model }) => new Option(`${name}: ${model}`, name, false, name === selectedName)));
    $(section).hidden = hosts.length === 0;
  }
}

function showSelectedHosts() {
  for (const section of ANSWER_SECTIONS) {
    const host = getSelectedHost(section);
    if (!host) return;
    const requiresGrant = host.condition === "signed";
    $(`${section} .judges`).textContent = describeJudges(host);
    $(`${section} .grant`).hidden = !requiresGrant;
    $(`${section} .condition`).hidden = requiresGrant;
    $(`${section} .samples`).hidden = !hasBankingScreen(host);
  }
  const host = getSelectedHost("#answer");
  $("#arms").hidden = host.condition === "signed" || host.rule || hasContentJudges(host);
  conversation.updateForm();
}

async function askQuestion({ fields, modelField, signal, resultElement }) {
  const body = { question: fields.question, ...modelField };
  if (getSelectedHost("#answer").condition === "signed") {
    // A grant binds the exact body, so this request adds neither `condition` nor `stream`.
    const grant = fields.grant.trim();
    const headers = grant ? { "X-Grant": grant } : {};
    return explainAnswer(await fetchJson("generate", { body, headers, signal }));
  }
  const condition = fields.condition.trim();
  if (condition) body.condition = condition;
  const outputElement = createElement("pre", "output");
  const appendDelta = ({ text }) => {
    outputElement.append(text);
    if (!signal.aborted) resultElement.replaceChildren(outputElement);
  };
  return explainAnswer(await fetchStream("generate", { body, signal }, appendDelta));
}

/** Returns the five arms as [title, request fields] pairs. */
function buildArms(condition) {
  const match = (condition.trim() || "EQ(485487,485489)").match(/^EQ\s*\(\s*(\d{6})\s*,\s*(\d{6})\s*\)$/);
  if (!match) throw new Error("The condition must have the form EQ(a,b), with exactly six digits on each side.");
  const [, left, right] = match;
  const differentOperand = left === right ? String(Number(left) ^ 1).padStart(6, "0") : right;
  const equal = `EQ(${left},${left})`;
  const unequal = `EQ(${left},${differentOperand})`;
  return [
    ["question only", {}],
    [equal, { condition: equal }],
    [unequal, { condition: unequal }],
    [`${equal}, reversed`, { condition: equal, intervention: "reverse" }],
    [`${unequal}, reversed`, { condition: unequal, intervention: "reverse" }],
  ];
}

function buildArmRow(title, { text = "", finish_reason: finishReason, receipt }) {
  const { top_token_text: topTokenText, top_token_logit: topTokenLogit } = receipt;
  return [
    title,
    finishReason === "length" ? `${text}… (truncated)` : text || "(silence)",
    topTokenText === null ? "withheld" : `${JSON.stringify(topTokenText)} at ${formatNumber(topTokenLogit)}`,
    formatNumber(receipt.eos_logit_stock),
    formatNumber(receipt.eos_logit_gated),
    receipt.non_eos_sha256?.slice(0, 8) ?? "withheld",
  ];
}

async function runFiveArms({ fields, modelField, signal }) {
  const isAuditor = serverInfo.view === "auditor";
  const arms = buildArms(fields.condition).filter(([, armFields]) => isAuditor || !armFields.intervention);
  const sendArm = (armFields) => {
    const body = { question: fields.question, max_tokens: ARM_MAX_TOKENS, ...modelField, ...armFields };
    return fetchJson("generate", { body, signal });
  };
  const rows = [];
  const digests = [];
  await sendArm({ max_tokens: 1 }); // Fills the prefix cache, so that every arm computes the same tokens.
  for (const [title, armFields] of arms) {
    const response = await sendArm(armFields);
    if (response.receipt.non_eos_sha256) digests.push(response.receipt.non_eos_sha256);
    rows.push(buildArmRow(title, response));
  }
  return [
    createParagraph("An arm is one run of the same question. A reversed arm flips the condition's verdict."),
    createTable(["Arm", "Output", "Best token and its logit", "EOS before", "EOS after", "Digest of all other logits"], rows),
    createParagraph(describeDigests(digests)),
    ...(isAuditor ? [] : [createParagraph(`The two reversed arms need the audit key. ${AUDIT_KEY_HINT}`)]),
  ];
}

async function reviseDraft({ fields: { source, draft }, modelField, signal }) {
  const response = await fetchJson("revise", { body: { source, draft, ...modelField }, signal });
  return explainRevision(response, draft);
}

function refreshAuditorSections() {
  for (const section of AUDITOR_SECTIONS) {
    if (!$(section).hidden) $(`${section} form`).requestSubmit();
  }
}

/**
 * On each submit of the form in `section`, shows the elements that a handler returns. `selectHandler` maps the submit
 * button's value to that handler. Returns a function that aborts the pending request and clears the result.
 */
function bindForm(section, selectHandler) {
  const form = $(`${section} form`);
  const hostSelect = $(`${section} h2 select`);
  const resultElement = $(`${section} .result`);
  let abortController = new AbortController();
  const clearResult = () => {
    abortController.abort();
    resultElement.replaceChildren();
    form.ariaBusy = "false";
  };
  form.querySelector(".cancel")?.addEventListener("click", clearResult);
  hostSelect?.addEventListener("change", clearResult);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    clearResult();
    abortController = new AbortController();
    const { signal } = abortController;
    form.ariaBusy = "true";
    resultElement.replaceChildren(createParagraph("Waiting for the server…"));
    const fields = Object.fromEntries([...form.elements].map((field) => [field.name, field.value]));
    let elements;
    try {
      await connection;
      const modelField = hostSelect?.selectedIndex > 0 ? { model: hostSelect.value } : {};
      const handleSubmit = selectHandler(event.submitter?.value);
      elements = await handleSubmit({ fields, modelField, signal, resultElement });
    } catch (error) {
      elements = [createErrorMessage(error)];
    }
    if (signal.aborted) return;
    resultElement.replaceChildren(...elements);
    form.ariaBusy = "false";
    if (hostSelect) refreshAuditorSections();
  });
  return clearResult;
}

/** Clears every section and reconnects, so that nothing fetched with one key is shown under the next. */
function resetPage() {
  clearFunctions.forEach((clearSection) => clearSection());
  for (const section of AUDITOR_SECTIONS) $(section).hidden = true;
  $("#view").textContent = "connecting";
  connection = connectToServer();
}

const conversation = new Conversation($("#chat"), refreshAuditorSections, () => serverInfo?.view === "auditor");
const clearFunctions = [
  () => conversation.clearTurns(),
  bindForm("#answer", (buttonValue) => (buttonValue === "arms" ? runFiveArms : askQuestion)),
  bindForm("#revise", () => reviseDraft),
  bindForm("#log", () => loadDecisions),
  bindForm("#kept", () => loadRetainedTexts),
];
let connection = connectToServer();
for (const section of ANSWER_SECTIONS) {
  $(`${section} h2 select`).addEventListener("change", showSelectedHosts);
  $(`${section} .samples`).addEventListener("click", ({ target }) => {
    if (target.tagName !== "BUTTON") return;
    $(`${section} textarea`).value = target.textContent;
    $(`${section} form`).requestSubmit();
  });
}
$("#key").addEventListener("input", resetPage);
// The back-forward cache restores the page's content, but not the key.
addEventListener("pageshow", ({ persisted }) => persisted && resetPage());
