// One JSON value in "localStorage" or "sessionStorage". Where storage is blocked or full, it lasts until a reload.

export class Stored {
  constructor(area, name, initial) {
    this.area = area;
    this.name = `plait.${name}`;
    try {
      this.value = JSON.parse(window[area].getItem(this.name)) ?? initial;
    } catch {
      this.value = initial;
    }
  }

  save(value = this.value) {
    this.value = value;
    try {
      window[this.area].setItem(this.name, JSON.stringify(value));
    } catch (error) {
      console.warn(`${this.name} was not saved: ${error.message}`);
    }
  }
}
