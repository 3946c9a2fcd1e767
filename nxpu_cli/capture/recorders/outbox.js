// Starts recorder.js in a page or worker that `nxpu capture` drives, and holds the trace until
// nxpu fetches it. Nothing is sent over the network, so the page's security policy is no obstacle.
globalThis.nxpuTake ??= globalThis.GPUDevice && (() => {
  "use strict";
  const BATCH_BYTES = 1 << 20;
  const parts = [];
  const id = crypto.randomUUID();
  const recording = nxpuRecord((bytes) => void parts.push(bytes));

  function base64(bytes) {
    if (bytes.toBase64) return bytes.toBase64();
    let text = "";
    for (let start = 0; start < bytes.length; start += 8192) {
      text += String.fromCharCode(...bytes.subarray(start, start + 8192));
    }
    return btoa(text);
  }

  let stopping;
  let stopped = false;
  const batch = new Uint8Array(BATCH_BYTES);
  // The next bytes of the trace. `whole` says that they end where a record does.
  return function take(stop) {
    if (stop) stopping ??= recording.stop().then(() => (stopped = true));
    let size = 0;
    while (parts.length && size < BATCH_BYTES) {
      const part = parts[0].subarray(0, BATCH_BYTES - size);
      batch.set(part, size);
      size += part.length;
      parts[0] = parts[0].subarray(part.length);
      if (!parts[0].length) parts.shift();
    }
    const data = base64(batch.subarray(0, size));
    const whole = !parts.length;
    return { id, data, busy: recording.busy, whole, ended: stopped && whole };
  };
})();
