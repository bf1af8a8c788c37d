"""The forest as a step of a River pipeline, on the Shuttle sensor data that River bundles."""

from river import anomaly, compose, datasets, metrics

from streamiforest import StreamingIsolationForest


def main():
    # Where HalfSpaceTrees needs a scaler in front, the forest takes numbers as they are.
    # The filter flags the highest 7% of scores, which is about the share of faults in this data.
    model = compose.SelectType(int, float) | anomaly.QuantileFilter(
        StreamingIsolationForest(seed=0), q=0.93, protect_anomaly_detector=False
    )
    precision, recall = metrics.Precision(), metrics.Recall()
    for x, label in datasets.Shuttle().take(10_000):
        is_anomaly = model["QuantileFilter"].classify(model.score_one(x))
        model.learn_one(x)
        precision.update(bool(label), is_anomaly)
        recall.update(bool(label), is_anomaly)
    print(precision, recall, sep="\n")
    return precision.get(), recall.get()


if __name__ == "__main__":
    main()
