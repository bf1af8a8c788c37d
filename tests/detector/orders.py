"""Generated orders, in which each product has its own unit price."""

import numpy as np

from tests.detector.streams import START_TIME


def generate_orders(count, product_count=60):
    """Return orders whose quantity varies far more than the product's unit price does."""
    rng = np.random.default_rng(0)
    products = rng.integers(product_count, size=count)
    unit_prices = rng.uniform(2, 40, product_count)[products] * rng.lognormal(0, 0.05, count)
    quantities = np.ceil(rng.lognormal(3, 0.6, count))
    return [
        {"product": f"p{product}", "quantity": quantity, "total": round(quantity * unit_price, 2)}
        for product, quantity, unit_price in zip(
            products.tolist(), quantities.tolist(), unit_prices.tolist(), strict=True
        )
    ]


def add_arrival_times(events, mean_gap_seconds):
    times = np.random.default_rng(1).exponential(mean_gap_seconds, len(events)).cumsum().round()
    return [
        event | {"ts": START_TIME + time}
        for event, time in zip(events, times.tolist(), strict=True)
    ]
