FROM python:3.15-slim

RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir '/source[kafka,confluent,registry,serve]' \
    && useradd --uid 10001 --create-home streamiforest
COPY examples/kafka_payments.py /examples/

USER 10001
WORKDIR /home/streamiforest
ENV NUMBA_CACHE_DIR=/home/streamiforest/.cache/numba PYTHONUNBUFFERED=1
# Compile the kernels now, so that a new container starts scoring at once.
RUN streamiforest demo > /dev/null

ENTRYPOINT ["streamiforest"]
CMD ["kafka", "--help"]
