const form = document.forms[0];
const gallery = document.getElementById("gallery");
const scenes = [...gallery.children];

// Hide the panels that do not match the form, and sort scenes by descending mean distance.
function filterGallery() {
  const { row, category, failure, query } = Object.fromEntries(new FormData(form));
  const meanDistances = new Map();
  for (const scene of scenes) {
    const panels = [...scene.querySelectorAll("figure")];
    for (const panel of panels) {
      const text = scene.querySelector("h3").textContent + panel.textContent;
      panel.hidden =
        (row && panel.dataset.row !== row) ||
        (failure && panel.dataset.failure !== failure) ||
        !text.toLowerCase().includes(query.toLowerCase());
    }
    const visible = panels.filter((panel) => !panel.hidden);
    scene.hidden = !visible.length || (category && scene.dataset.category !== category);
    const total = visible.reduce((sum, panel) => sum + Number(panel.dataset.distance), 0);
    meanDistances.set(scene, total / (visible.length || 1));
  }
  gallery.append(...scenes.sort((a, b) => meanDistances.get(b) - meanDistances.get(a)));
  form.elements.count.value = `${scenes.filter((scene) => !scene.hidden).length} shown`;
}

form.addEventListener("input", filterGallery);
form.addEventListener("submit", (event) => event.preventDefault());
filterGallery();
