// A printout has every card in full.

addEventListener("beforeprint", () => {
  const folded = document.querySelectorAll("details.finding:not([open])");
  for (const card of folded) card.open = true;
  addEventListener("afterprint", () => folded.forEach((card) => (card.open = false)), { once: true });
});
