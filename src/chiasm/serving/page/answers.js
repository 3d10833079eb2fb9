// A prediction, as its task is best read.

import { ask, call, failure, make, show } from "./tools.js";

const MOST_BARS = 6;
const MOST_BOXES = 3;
const percent = (chance) => `${(100 * chance).toFixed(chance > 0.995 || chance < 0.1 ? 1 : 0)}%`;
const triple = (each) => `${each.subject} ${each.predicate} ${each.object}`;
const place = (box) => `[${box.map(Math.round).join(", ")}]`;

// Each gives a headline, and [name, chance] pairs.
const READINGS = {
  classify: (found) => [
    [found.label].flat().join(", ") || "None of the labels",
    found.top.map((each) => [each.label, each.confidence]),
  ],
  vqa: (found) => [found.answer, found.top.map((each) => [each.answer, each.confidence])],
  choice: (found, fields) => [found.answer, found.chances.map((chance, n) => [fields.choices[n], chance])],
  retrieval: (found) => [found.match ? "They match" : "They do not match", [["match", found.score]]],
  generate: (found) => [found.output, []],
  grounding: (found, fields) => [
    fields.span || fields.text,
    found.boxes.slice(0, MOST_BOXES).map((box, n) => [place(box), found.confidences[n]]),
  ],
  relation: (found) =>
    found.relations
      ? [
          found.relations.map(triple)[0] ?? "No relations",
          found.relations.map((e) => [triple(e), e.confidence]),
        ]
      : [`${found.triple.join(" ")}: ${found.holds ? "yes" : "no"}`, []],
};

export async function predict(mode, fields) {
  const asked = { run: mode.source, task: mode.task, ...fields };
  const found = await ask("predict", asked);
  const [headline, chances] = READINGS[mode.kind](found, fields);
  const ranked = chances.sort((a, b) => b[1] - a[1]).slice(0, MOST_BARS);
  const figure = make("figure");
  const parts = [
    make("p", { className: "soft" }, `${percent(found.confidence)} confident`),
    make("h2", { id: "answer", dir: "auto" }, headline),
    make("ol", { className: "bars" }, ...ranked.map(bar)),
  ];
  const draw = async (word) => {
    const picture = await (await call("draw", { ...asked, require: undefined, word })).blob();
    figure.replaceChildren(
      show(make("img", { id: "drawn", alt: "The photo, with what was found" }), picture),
    );
  };
  const hasHeat = mode.fuses && fields.image?.length && fields.text;
  const first = mode.kind === "grounding" ? fields.span || fields.text : undefined;
  if (mode.kind === "grounding" || mode.kind === "relation") await draw(first);
  const words = hasHeat && wordButtons(fields.text, first, draw, figure);
  return [make("div", { className: "reading" }, ...parts, words, asJson(found)), figure];
}

export async function embed(mode, fields) {
  const found = await ask("embed", { run: mode.source, ...fields });
  return [make("h2", { id: "answer" }, `A vector of ${found.vector.length} numbers`), asJson(found, true)];
}

function bar([name, chance]) {
  const meter = make("progress", { max: 1, value: chance, ariaLabel: name });
  return make("li", {}, make("span", { dir: "auto" }, name), meter, make("span", {}, percent(chance)));
}

// The browser knows where words end, in Chinese too. Grounding has its whole `phrase` on offer as well.
function wordButtons(text, phrase, draw, figure) {
  const segments = [...new Intl.Segmenter(undefined, { granularity: "word" }).segment(text)];
  const words = segments.filter((each) => each.isWordLike).map((each) => each.segment);
  const buttons = [...new Set(phrase ? [phrase, ...words] : words)]
    .slice(0, 40)
    .map((word) =>
      make("button", { type: "button", ariaPressed: String(word === phrase), onclick: choose }, word),
    );
  async function choose({ target }) {
    const isOn = target.ariaPressed !== "true";
    for (const each of buttons)
      Object.assign(each, { ariaPressed: String(isOn && each === target), disabled: true });
    try {
      if (isOn || phrase) await draw(isOn ? target.textContent : undefined);
      else figure.replaceChildren();
    } catch (error) {
      figure.replaceChildren(failure(error));
    }
    for (const each of buttons) each.disabled = false;
  }
  return make("p", { className: "words" }, make("span", { className: "soft" }, "Heat map for"), ...buttons);
}

function asJson(found, open = false) {
  const text = JSON.stringify(found, null, open ? 0 : 2);
  return make("details", { open }, make("summary", {}, "JSON"), make("pre", {}, text));
}
