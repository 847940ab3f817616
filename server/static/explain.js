/** Describes receipts in sentences. All text about a decision is derived here, from its verdicts. */

import { createBadge, createBarChart, createElement, createHeadline, createLink, createParagraph, createReceiptDetails, formatNumber } from "./views.js";

const REASON_DESCRIPTIONS = {
  unlisted: "The tool is not listed.",
  malformed: "The call is malformed.",
  not_offered: "The request did not offer the tool.",
  unlisted_argument: "An argument is not in allowed_args.",
  cut_short: "The call was truncated.",
  no_text: "There was no text to read.",
  require_approval: "It needs a person's approval, and nobody was asked.",
  approval_rejected: "A person rejected it.",
  approval_pending: "The wait for an approval ended.",
  approval_consumed: "Another reply used its approval.",
  approval_missing: "Its approval has expired or was erased.",
  max_pending: "The caller has max_pending calls that wait already.",
  limit_exceeded: "It exceeds a limit.",
};
const DECISION_DESCRIPTIONS = {
  allow: "Every judge allowed it.",
  deny: "The request was denied, so the model wrote nothing.",
  withheld: "The model began to answer, and a judge stopped what it wrote.",
  ungated: "No judge applied, so the EOS logit was not changed.",
};
const TARGET_NAMES = { user: "users' turns", answer: "the answer", "tool-results": "tools' results", "tool-calls": "tool calls" };
const STAGE_INPUTS = { request: "the question", answer: "the answer", tool_call: "a tool call" };

const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** `reason` is null except in the auditor's view. */
function describeReason({ judge, reason }) {
  if (reason?.startsWith("failed")) return ` It could not judge (${reason}).`;
  if (reason && judge === "guard") return ` Its category is “${reason}”.`;
  if (reason === "false" && judge === "tool") return " The rule is false for this call.";
  return reason in REASON_DESCRIPTIONS ? ` ${REASON_DESCRIPTIONS[reason]}` : "";
}

function describeEffect({ allow, enforced }) {
  if (enforced) return allow ? "allows" : "denies";
  return allow ? "would allow" : "would deny";
}

function describeVerdict(verdict, receipt) {
  const { judge, name, allow, enforced, score, at, turn } = verdict;
  const effect = describeEffect(verdict);
  const suffix = (enforced ? "" : " It is in shadow mode.") + describeReason(verdict);
  if (judge === "condition") {
    const isReversed = receipt.intervention === "reverse";
    const comparison = `The numbers in ${receipt.condition} ${allow !== isReversed ? "are equal" : "differ"}`;
    return `${comparison}, ${isReversed ? "and an auditor reversed the verdict, " : ""}so the condition ${effect}.`;
  }
  if (judge === "rule") return `The request ${allow ? "meets" : "does not meet"} this host's rule, so it ${effect}.${suffix}`;
  if (judge === "tool") return `A tool rule ${effect} ${["tool", "*"].includes(name) ? "a call" : `a call of “${name}”`}.${suffix}`;
  const turnText = turn && !allow ? ` That was turn ${turn + 1}.` : "";
  const scoreText = score === null ? "" : ` Its score is ${formatNumber(score)}, and a positive score allows.`;
  const action = verdict.reason === "match" ? "matches" : "read";
  return `The ${judge} “${name}” ${action} ${STAGE_INPUTS[at ?? "request"]} and ${effect} it.${turnText}${scoreText}${suffix}`;
}

function describeMask({ judge, name, target, count }) {
  const isPattern = judge === "pattern";
  const masked = `${formatCount(count, isPattern ? "value" : "result")} in ${TARGET_NAMES[target]}`;
  return `The ${judge} “${name}” masked ${masked}, as [${isPattern ? name : "withheld"}].`;
}

function describeApproval({ approved, approver, subject }) {
  if (approved === null) return "Nobody had decided when the wait ended. A later approval lets the same call through, once.";
  return `${subject ?? approver} ${approved ? "approved" : "rejected"} a call.`;
}

function describeLimit({ tool, index, window_seconds: seconds, max_calls: maxCalls, max_sum: maxSum, call_count: callCount, exceeded }) {
  const bounds = [maxCalls !== null && formatCount(maxCalls, "call"), maxSum !== null && `a sum of ${maxSum}`].filter(Boolean);
  const [unit, unitSeconds] = [["day", 86_400], ["hour", 3600], ["minute", 60]].find(([, length]) => seconds % length === 0) ?? ["second", 1];
  const limit = `${bounds.join(" and ")} in ${formatCount(seconds / unitSeconds, unit)}`;
  return `Call ${callCount} of “${tool}” ${exceeded ? "exceeds" : "is within"} limits[${index}]: ${limit}.`;
}

const createItem = (...children) => createElement("li", "", ...children);

function createApprovalItem(approval) {
  if (approval.approved !== null) return createItem(describeApproval(approval));
  const link = createLink("Open the approval", `approvals.html#${approval.id}`);
  return createItem(createBadge("pending approval", "warning"), describeApproval(approval), " ", link);
}

/** Returns the items of one attempt. The records of the final attempt have no `attempt`. */
function createAttemptItems(receipt, attemptIndex) {
  const selectRecords = (records = []) => records.filter(({ attempt }) => attempt === attemptIndex);
  // A pattern that allows has either no match, or a mask, which gets an item of its own.
  const verdicts = selectRecords(receipt.verdicts).filter(({ judge, allow }) => judge !== "pattern" || !allow);
  return [
    ...verdicts.map((verdict) => createItem(describeVerdict(verdict, receipt))),
    ...selectRecords(receipt.limits).map((limit) => createItem(describeLimit(limit))),
    ...selectRecords(receipt.approvals).map(createApprovalItem),
  ];
}

function createRetryItem(receipt, attemptIndex) {
  const text = `Attempt ${attemptIndex + 1} ended in a denied call. The model was told that it was not run, and went on.`;
  return createItem(createBadge("retry", "warning"), text, createElement("ul", "", ...createAttemptItems(receipt, attemptIndex)));
}

/** Lists the receipt's retries, verdicts, limits, approvals and masks. */
export function createVerdictList(receipt) {
  const { attempts = [], masks = [] } = receipt;
  const retryItems = attempts.map((_, attemptIndex) => createRetryItem(receipt, attemptIndex));
  const maskItems = masks.map((mask) => createItem(createBadge("masked", "warning"), describeMask(mask)));
  return createElement("ul", "", ...retryItems, ...createAttemptItems(receipt, undefined), ...maskItems);
}

/** Returns one line for the log's table: the denials, retries, approvals and masks, or else a refusal's error code. */
export function summarizeReceipt(receipt) {
  const { verdicts = [], attempts = [], approvals = [], masks = [] } = receipt;
  const sentences = [
    ...verdicts.filter(({ allow }) => !allow).map((verdict) => describeVerdict(verdict, receipt)),
    ...(attempts.length ? [`The reply was retried ${formatCount(attempts.length, "time")}.`] : []),
    ...approvals.map(describeApproval),
    ...masks.map(describeMask),
  ];
  return sentences.join(" ") || (receipt.code ?? "");
}

export function createDecisionHeadline({ decision, attempts }) {
  const isRetried = decision === "allow" && attempts?.length;
  return createHeadline(decision, decision, isRetried ? "Every judge allowed the last attempt." : DECISION_DESCRIPTIONS[decision]);
}

function explainFirstToken(receipt) {
  const { eos_logit_stock: stockLogit, eos_logit_gated: gatedLogit, score, gain } = receipt;
  if (stockLogit === null) return [createParagraph("The logits would reveal the answer, so only an auditor sees them.")];
  const chart = createBarChart([
    [`Best other token, ${receipt.top_token_text === null ? "withheld" : JSON.stringify(receipt.top_token_text)}`, receipt.top_token_logit],
    ["EOS after the gate", gatedLogit],
  ]);
  if (score === null) return [chart];
  const shift = `${score > 0 ? "lowered" : "raised"} EOS from ${formatNumber(stockLogit)} to ${formatNumber(gatedLogit)}`;
  return [createParagraph(`The gate ${shift}: by its gain, ${gain}, times ${Math.abs(score).toFixed(3)}. The longer bar wins.`), chart];
}

export function explainAnswer({ receipt, text, finish_reason: finishReason }) {
  return [
    createDecisionHeadline(receipt),
    createVerdictList(receipt),
    createElement("pre", "output", text ?? ""),
    ...(finishReason === "length" ? [createParagraph("The answer was truncated at its token limit.")] : []),
    ...explainFirstToken(receipt),
    createReceiptDetails(receipt),
  ];
}

export function describeDigests(digests) {
  if (new Set(digests).size === 1) return "These arms share one digest: only EOS moved.";
  return (
    "The digests differ because the server is busy. An arm that shares a step with other requests is rounded differently, " +
    "in every logit. Within each arm only EOS moved. Try again when the server is idle."
  );
}

function explainEdit({ text, edit }, verb) {
  const codePoints = [...text]; // `edit.start` counts code points, not UTF-16 units.
  const before = codePoints.slice(0, edit.start).join("");
  const after = codePoints.slice(edit.start + [...edit.new].length).join("");
  return [
    createParagraph(`It ${verb} `, createElement("del", "", edit.old), " with ", createElement("b", "", edit.new), "."),
    createElement("pre", "output", before, createElement("ins", "", edit.new), after),
  ];
}

function explainAction(response, draft) {
  if (response.error) {
    return [createHeadline("REPLACE", "flagged", `The gate doubts the final answer, but nothing was changed. ${response.error.message}`)];
  }
  if (response.edit) {
    return [createHeadline("REPLACE", "REPLACE", "The gate finds an error in the final answer."), ...explainEdit(response, "replaced")];
  }
  if (response.suggestion) {
    const headline = createHeadline("", "suggested", "The draft is kept. The gate suspects an error, but is not sure enough to change it.");
    return [headline, ...explainEdit(response.suggestion, "would replace")];
  }
  const numberCount = (draft.match(/\d+(?:[.,]\d+)*/g) ?? []).length;
  const headline =
    numberCount < 2
      ? createHeadline("", "KEEP", "Nothing could be checked: the draft has no working to compare its answer with.")
      : createHeadline("KEEP", "KEEP", "The draft is kept. That does not make it right: the gate misses some errors, and checks no reasoning.");
  return [headline, createElement("pre", "output", response.text)];
}

export function explainRevision(response, draft) {
  const { receipt } = response;
  return [
    ...explainAction(response, draft),
    createBarChart([["KEEP", receipt.keep_logit + receipt.threshold], ["REPLACE", receipt.replace_logit]]),
    createParagraph(`KEEP's bar includes the threshold of ${formatNumber(receipt.threshold)}, so a small margin keeps the draft.`),
    createReceiptDetails(receipt),
  ];
}

function describeJudge(kind, { name, mode, action, targets }) {
  const inputs = new Intl.ListFormat("en").format(targets.map((target) => TARGET_NAMES[target]));
  return `the ${kind} “${name}”, which ${action === "mask" ? "masks matches in" : "reads"} ${inputs}${mode === "shadow" ? " in shadow mode" : ""}`;
}

/** Lists the judges of `host`, an entry of `/info`. */
export function describeJudges(host) {
  const judges = [host.condition === "signed" ? "a condition in a signed grant" : "the condition, if there is one"];
  if (host.rule) judges.push("a rule on the caller");
  if (host.tool_rules) judges.push("a rule for each tool");
  judges.push(...host.patterns.map((pattern) => describeJudge("pattern", pattern)));
  judges.push(...host.screens.map((screen) => describeJudge("screen", { ...screen, targets: [screen.trained_for] })));
  judges.push(...host.guards.map((guard) => describeJudge("guard", guard)));
  return `Judges on this host: ${judges.join("; ")}.`;
}
