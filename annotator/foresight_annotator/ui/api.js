// HTTP requests. URLs are relative to the page, so a path prefix needs no configuration.

const REQUEST_TIMEOUT_MS = 40_000;

export const resolveUrl = (path) => new URL(path, location.href).href;

export async function callApi(method, path, body) {
  const response = await fetch(resolveUrl(`api/${path}`), {
    method,
    headers: { "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  }).catch(() => {
    throw new Error("The server did not respond.");
  });
  const payload = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(payload.detail ?? `The server returned HTTP ${response.status}.`);
  return payload;
}

export async function loadImage(path) {
  const image = new Image();
  image.src = resolveUrl(path);
  await image.decode().catch(() => {
    throw new Error("The scene's image did not load. Reload the page.");
  });
  return image;
}
