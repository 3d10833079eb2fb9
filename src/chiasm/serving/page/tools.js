// Elements and requests. Nothing on this page is ever parsed as HTML, so users' text stays text.

export const byId = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export class Locked extends Error {}

// A GET, or with `fields` a POST of them as a form. Empty ones are left out.
export async function call(path, fields) {
  const token = sessionStorage.getItem("token");
  const request = { headers: token ? { Authorization: `Bearer ${token}` } : {} };
  if (fields) Object.assign(request, { method: "POST", body: asForm(fields) });
  const response = await fetch(path, request).catch(() => {
    throw new Error("The service does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw response.status === 401 ? new Locked(error) : new Error(error);
}

export const ask = async (path, fields) => (await call(path, fields)).json();

function asForm(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) {
    if (value === undefined || value === "" || value.length === 0) continue;
    if (value[0] instanceof Blob) value.forEach((file) => form.append(name, file, name));
    else form.append(name, typeof value === "object" ? JSON.stringify(value) : value);
  }
  return form;
}

// Pictures are fetched, not linked, since an <img> cannot send the token.
export function show(image, blob) {
  const address = URL.createObjectURL(blob);
  image.src = address;
  const release = () => URL.revokeObjectURL(address);
  image.onload = image.onerror = release;
  return image;
}

export const failure = (error) => make("p", { className: "error", role: "alert" }, error.message);
