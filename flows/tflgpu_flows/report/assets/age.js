// Says when the shown run is old. A page outlives its build, so only the reader's clock can tell.
"use strict";
(() => {
  const DAY = 864e5, MINUTE = 6e4;
  const notice = document.getElementById("overdue");
  if (!notice) return;

  function check() {
    const age = Date.now() - Date.parse(notice.dataset.ended), days = Math.round(age / DAY);
    const overdue = age > 1000 * notice.dataset.patience;
    document.body.classList.toggle("overdue", overdue);
    notice.hidden = !overdue;
    for (const place of document.querySelectorAll("[data-age]")) {
      place.textContent = overdue ? place.dataset.age.replace("#", days.toLocaleString("en")) : "";
    }
  }

  check();
  setInterval(check, MINUTE);
})();
