// An index's items: the nearest to a query, or with none all of them, a page at a time.

import { ask, call, failure, make, show } from "./tools.js";

const PAGE = 24;
const THUMBNAIL = 400;
const MOST_FIELDS = 3;

// `onPick` is given the photo of an item that was clicked.
export async function search(mode, fields, onPick) {
  const grid = make("ul", { className: "gallery" });
  const add = (items) => grid.append(...items.map((item) => card(item, onPick)));
  const { where = "", rerank, ...query } = fields;
  if (Object.values(query).some((value) => value && value.length !== 0)) {
    const { results } = await ask("search", { index: mode.source, k: PAGE, ...fields });
    add(results);
    return [
      make("p", { className: "soft" }, results.length ? `The nearest ${results.length}` : "Nothing fits."),
      grid,
    ];
  }
  const more = make("button", { type: "button", className: "more" }, "Show more");
  async function turnPage() {
    more.hidden = true;
    const page = new URLSearchParams({
      index: mode.source,
      limit: PAGE,
      offset: grid.children.length,
      where,
    });
    const { items } = await ask(`items?${page}`);
    add(items);
    more.hidden = items.length < PAGE || grid.children.length >= mode.items;
  }
  more.onclick = () => turnPage().catch((error) => more.replaceWith(failure(error)));
  await turnPage();
  const count = where ? "" : `${mode.items.toLocaleString()} items. `;
  const note = grid.children.length ? `${count}Click a photo to find its like.` : "Nothing fits.";
  return [make("p", { className: "soft" }, note), grid, more];
}

function card({ id, image, score, ...fields }, onPick) {
  const filled = Object.entries(fields).filter(([, value]) => value !== null && value !== "");
  const written = filled.map(([name, value]) => [
    name,
    typeof value === "object" ? JSON.stringify(value) : value,
  ]);
  const title = [["id", id], ...written].map((pair) => pair.join(": ")).join("\n");
  const name = make("span", { className: "name", dir: "auto" }, String(id));
  const lines = written.slice(0, MOST_FIELDS).map(([, value]) => value);
  return make(
    "li",
    { title },
    image && photoButton(`.${image}`, id, onPick),
    make("p", {}, name, score !== undefined && make("b", {}, score.toFixed(3))),
    make("p", { className: "soft", dir: "auto" }, lines.join(" · ")),
  );
}

function photoButton(address, id, onPick) {
  const picture = make("img", { alt: "" });
  const button = make("button", { type: "button", ariaLabel: `Find photos like ${id}` }, picture);
  const fetched = async (size) => (await call(`${address}&size=${size}`)).blob();
  const lose = () => button.replaceChildren("No photo");
  fetched(THUMBNAIL).then((blob) => show(picture, blob), lose);
  button.onclick = () => fetched(4 * THUMBNAIL).then(onPick, lose);
  return button;
}
