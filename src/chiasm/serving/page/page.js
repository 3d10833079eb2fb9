// The page: a mode for each thing that the served runs and indexes can do, and the form that it needs.

import { embed, predict } from "./answers.js";
import { search } from "./gallery.js";
import { Locked, ask, byId, failure, make, show } from "./tools.js";

// A mode's title, the name of its text, and what it does.
const KINDS = {
  classify: ["Classify", "Text", "Gives the likeliest labels."],
  vqa: ["Ask", "Question", "Answers a question about the photo."],
  choice: ["Choose", "Question", "Picks the best of your choices."],
  generate: ["Caption", "Prompt", "Writes about the photo."],
  grounding: ["Ground", "What to find", "Draws the box of what you name, and where the model looked."],
  relation: ["Relate", "Text", "Draws the things in the photo, and how they relate."],
  retrieval: ["Match", "Text", "Tells whether the text describes the photo."],
  embed: ["Embed", "Text", "Gives the input's vector."],
  search: ["Search", "Words", "Finds the nearest items."],
};

const lines = (text) =>
  text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
const names = (text) => lines(text.replace(/[,，、]/g, "\n"));
const quoted = (text) => `"${text.replaceAll('"', '""')}"`;
const pair = (line) =>
  line
    .match(/^([^=:：]*)[=:：]?(.*)$/)
    .slice(1)
    .map((part) => part.trim());

// By role: a title, a hint, the element, and how to read it.
const FIELDS = {
  text: ["Text", "", "input"],
  labels: ["Labels", "cat, dog, bicycle", "input", names],
  choices: ["Choices", "One on each line", "textarea", lines],
  span: ["Only this phrase of it", "", "input"],
  boxes: [
    "Candidate boxes",
    "x1, y1, x2, y2 in pixels, one on each line",
    "textarea",
    (text) => lines(text).map(names),
  ],
  mentions: ["Mentions", '[{"span": "he", "box": 0}]', "input"],
  triple: ["Relation to verify", "person, ride, horse", "input", names],
  context: ["Context", "Facts or history", "input"],
  table: ["Fields", "brand: Acme", "textarea", (text) => Object.fromEntries(lines(text).map(pair))],
  tags: ["Tags", "dog, ball", "input", names],
  require: ["Words that it must use", "dog, ball", "input", names],
  video: ["Video", "", "file"],
  audio: ["Sound", "", "file"],
};
const ALWAYS_IN_VIEW = ["text", "video", "audio"];

let mode, readers;
let photos = [];
let latest = 0; // An answer that a later request has overtaken is dropped.

function modesOf({ runs, indexes }) {
  const rerankers = runs.filter((run) => run.fuses && run.tasks.some((each) => each.kind === "retrieval"));
  const ofRun = (run) =>
    (run.tasks.length ? run.tasks : [{ kind: "embed", required: [], optional: run.embeds }]).map((task) => ({
      ...task,
      source: run.name,
      fuses: run.fuses,
    }));
  const ofIndex = (each) => ({
    ...each,
    kind: "search",
    source: each.name,
    required: [],
    optional: each.reads,
    rerankers,
  });
  return [...runs.flatMap(ofRun), ...indexes.map(ofIndex)];
}

function enter(chosen, button) {
  const typed = byId("ask").elements.text?.value;
  [mode, readers] = [chosen, {}];
  for (const each of byId("modes").children) each.ariaPressed = String(each === button);
  const roles = [...mode.required, ...mode.optional];
  const written = roles.filter((role) => role in FIELDS);
  const isInView = (role) => mode.required.includes(role) || ALWAYS_IN_VIEW.includes(role);
  const further = written.filter((role) => !isInView(role)).map(field);
  byId("fields").replaceChildren(
    ...written.filter(isInView).map(field),
    ...(mode.kind === "search" ? searchFields() : []),
    further.length ? make("details", {}, make("summary", {}, "More inputs"), ...further) : "",
  );
  if (typed && mode.required.includes("text")) byId("ask").elements.text.value = typed;
  byId("photo").hidden = !roles.includes("image");
  byId("go").textContent = KINDS[mode.kind][0];
  if (mode.kind === "search") {
    usePhotos([]); // The last mode's photo would join every query.
    return submit({});
  }
  latest++;
  present([make("p", { className: "soft waiting" }, KINDS[mode.kind][2])]);
}

function field(role) {
  const [title, placeholder, kind, read = (text) => text] = FIELDS[role];
  const required = mode.required.includes(role);
  const input = make(kind === "file" ? "input" : kind, { name: role, placeholder, required, dir: "auto" });
  if (kind === "file") input.type = "file";
  readers[role] = () => (kind === "file" ? [...input.files] : input.value.trim() && read(input.value.trim()));
  return make("label", {}, role === "text" ? KINDS[mode.kind][1] : title, input);
}

function searchFields() {
  const select = (name, first, values) =>
    make("select", { ariaLabel: name }, first, ...values.map((each) => new Option(each, each)));
  const column = select("Column", new Option("None", ""), mode.columns);
  const operator = select("Operator", null, ["=", "!=", "<", ">", "~"]);
  const value = make("input", { ariaLabel: "Value", dir: "auto" });
  const rerank = select(
    "Rerank",
    new Option("None", ""),
    mode.rerankers.map((run) => run.name),
  );
  readers.where = () => column.value && `${quoted(column.value)} ${operator.value} ${quoted(value.value)}`;
  readers.rerank = () => rerank.value;
  const filter = make("label", {}, "Filter", make("span", { className: "filter" }, column, operator, value));
  return [
    mode.columns.length ? filter : "",
    mode.rerankers.length ? make("label", {}, "Rank again with", rerank) : "",
  ];
}

function readForm() {
  const fields = Object.fromEntries(Object.entries(readers).map(([role, read]) => [role, read()]));
  return byId("photo").hidden ? fields : { ...fields, image: photos };
}

async function submit(fields) {
  const turn = ++latest;
  const answer = { search, embed }[mode.kind] ?? predict;
  byId("result").ariaBusy = "true";
  const parts = await answer(mode, fields, findLike).catch((error) => [failure(error)]);
  if (turn === latest) present(parts);
}

function present(parts) {
  byId("result").replaceChildren(...parts.filter(Boolean));
  byId("result").ariaBusy = "false";
}

function findLike(photo) {
  if (byId("ask").elements.text) byId("ask").elements.text.value = "";
  usePhotos([photo]);
}

// If nothing else is needed, the answer comes unasked.
function usePhotos(files) {
  photos = [...files];
  const preview = (file) => show(make("img", { alt: file.name ?? "" }), file);
  byId("previews").replaceChildren(...photos.map(preview));
  byId("remove").hidden = !photos.length;
  byId("invitation").hidden = photos.length > 0;
  if (photos.length && byId("ask").checkValidity()) submit(readForm());
}

async function start() {
  try {
    const modes = modesOf(await ask("info"));
    const buttons = modes.map((each) => {
      const source = each.task && each.task !== each.kind ? `${each.source} · ${each.task}` : each.source;
      const button = make("button", { onclick: () => enter(each, button) }, KINDS[each.kind][0]);
      button.append(make("small", {}, source));
      return button;
    });
    byId("modes").replaceChildren(...buttons);
    byId("unlock").hidden = byId("trouble").hidden = true;
    document.querySelector("main").hidden = false;
    buttons[0].click();
  } catch (error) {
    const isLocked = error instanceof Locked;
    byId("unlock").hidden = !isLocked;
    byId("trouble").hidden = isLocked && !sessionStorage.getItem("token");
    byId("trouble").textContent = isLocked ? "That is not the token." : error.message;
  }
}

function takeFiles(event, files) {
  if (!files.length) return;
  event.preventDefault(); // Or the browser would leave the page to show the file.
  if (mode && !byId("photo").hidden) usePhotos(files);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  submit(readForm());
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.elements.token.value.replace(/[^!-~]/g, ""));
  start();
};
byId("files").onchange = ({ target }) => {
  usePhotos(target.files);
  target.value = "";
};
byId("remove").onclick = () => usePhotos([]);
document.onpaste = (event) => takeFiles(event, event.clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
};
document.ondragleave = () => byId("drop").classList.remove("over");
document.ondrop = (event) => {
  byId("drop").classList.remove("over");
  takeFiles(event, event.dataTransfer.files);
};
start();
