"""Draws the pictures in the docs:  python docs/images/draw.py"""

import runpy
import tempfile
from contextlib import chdir
from pathlib import Path

from sklearn.datasets import load_breast_cancer

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinRegressor, compare, read_table

HERE = Path(__file__).absolute().parent
EXAMPLES = HERE.parent.parent / "examples"


def fitted(estimator, path, target):
    table = read_table(EXAMPLES / path)
    return estimator.fit(table.drop(target), table[target])


with tempfile.TemporaryDirectory() as directory, chdir(directory):
    runpy.run_path(str(EXAMPLES / "simulate_advertising.py"))
    advertising = read_table("markets.csv")
homes = fitted(NearkinRegressor(location=("latitude", "longitude")), "sacramento.csv", "price")
listing = homes.report(read_table(EXAMPLES / "listings.csv")[:1])
people = fitted(KNeighborsRegressor(3, id="person"), "happiness.csv", "happiness")
weighted = {"metric": "manhattan", "scale": "range", "feature_weights": {"age": 7, "income": 10}, "drop": "gender"}
hobbies = fitted(KNeighborsRegressor(1, **weighted), "hobbies.csv", "spent")
globe = {"weights": "distance", "id": "station", "location": ("lat", "lon")}
weather = fitted(KNeighborsRegressor(4, **globe), "stations.csv", "temperature")
tumours = KNeighborsClassifier("auto", scale="standard").fit(*load_breast_cancer(return_X_y=True, as_frame=True))
census = compare(EXAMPLES / "census.csv", "population", k=range(1, 6), degree=range(1, 5), at={"year": 2022})
figures = {
    "advertising": compare(advertising, "Sales", split=(120, 40, 40), k=range(1, 11), learned=False).plot_error_by_k(),
    "census": census.plot_curves(),
    "books": compare(EXAMPLES / "more_books.csv", "sales", k=[1, 2, 3], at={"pages": 257}).plot_boundaries(),
    "weights": people.report([{"income": 80, "free_hours": 25}]).plot_neighbours(),
    "hobbies": hobbies.report([{"age": 55, "income": 66000, "children": 3}]).plot_neighbours(),
    "weather": weather.report([{"lat": 50.98, "lon": 11.03}]).plot_map(),
    "houses": listing.plot_map(),
    "diagnosis": tumours.report().plot_predicted(),
}
for name, figure in figures.items():
    figure.savefig(HERE / f"{name}.png", dpi=110)
