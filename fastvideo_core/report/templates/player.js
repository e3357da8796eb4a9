// Keeps the videos of a grid on one clock. Only those on the screen play, and only one is heard.
const startedPlayers = new WeakSet();
const startPlayers = () => document.querySelectorAll(".player").forEach(startPlayer);
startPlayers();

function startPlayer(player) {
  if (startedPlayers.has(player)) return;
  startedPlayers.add(player);
  const [button, slider] = player.querySelector(".controls").children;
  const visible = new Set();
  let videos = [];
  let isPlaying = true, time = 0, before = performance.now();
  const length = () => Math.max(0.1, ...videos.map(video => video.duration || 0));
  const watcher = new IntersectionObserver(changes => {
    for (const { target, isIntersecting } of changes) isIntersecting ? visible.add(target) : visible.delete(target);
  });
  const play = wanted => { isPlaying = wanted; button.textContent = wanted ? "Pause" : "Play"; };
  button.addEventListener("click", () => play(!isPlaying));
  slider.addEventListener("input", () => { play(false); time = slider.value * length(); });
  player.addEventListener("click", ({ target }) => {
    if (!target.matches(".sound")) return;
    for (const each of document.querySelectorAll(".sound")) {
      const video = each.previousElementSibling;
      video.muted = each !== target || !video.muted;
      each.setAttribute("aria-pressed", !video.muted);
    }
  });

  const follow = video => {
    const wanted = Math.min(time, video.duration), behind = wanted - video.currentTime;
    const runs = isPlaying && visible.has(video) && time < video.duration - 0.05;
    if (!runs) video.pause(); else if (video.paused && !video.ended) video.play().catch(() => {});
    if (!visible.has(video) || video.seeking) return;
    if (Math.abs(behind) > (runs ? 0.25 : 0.001)) video.currentTime = wanted;
    else video.playbackRate = Math.abs(behind) < 0.02 ? 1 : Math.max(0.5, Math.min(2, 1 + 4 * behind));
  };
  const tick = now => {
    if (!player.isConnected) return watcher.disconnect();
    videos = [...player.querySelectorAll("video")];  // on a served page, they may change
    videos.forEach(video => watcher.observe(video));
    const isWaiting = [...visible].some(video => video.seeking);
    if (isPlaying && !isWaiting) time += Math.min(0.2, Math.max(0, now - before) / 1000);
    if (isPlaying && time >= length()) time = 0;
    before = now;
    slider.value = time / length();
    videos.filter(video => video.readyState).forEach(follow);
    requestAnimationFrame(tick);
  };
  requestAnimationFrame(tick);
}
