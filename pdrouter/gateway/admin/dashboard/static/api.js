// Reads the gateway's admin routes.

const TIMEOUT_MS = 8000; // Longer than the gateway waits for a silent replica.

// Gives the `body`, or else the `trouble` in words, with the `status` if there was a reply.
export async function read(path, headers) {
  try {
    const response = await fetch(`admin/${path}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.ok) return { body: await response.json() };
    const told = (await response.json().catch(() => null))?.error?.message;
    return { status: response.status, trouble: told ?? `The gateway, or a proxy before it, answered ${response.status}.` };
  } catch {
    return { trouble: "The gateway is unreachable." };
  }
}
