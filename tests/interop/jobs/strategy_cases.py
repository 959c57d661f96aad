"""What else ParameterServerStrategy jobs put on a ps: tables, queues, moving averages and whole functions."""

from strategy_job import (
    VOCABULARY,
    batches,
    coordinator_of,
    fit,
    keras,
    main,
    np,
    random_data,
    summarize,
    summarize_variables,
    tf,
)

PS = "/job:ps/task:1"


def on_a_worker(strategy, function, times=1):
    step = tf.function(lambda: strategy.run(function))
    return [coordinator_of(strategy).schedule(step).fetch() for _ in range(times)][-1]


def looping_constraint(strategy, _):
    def by_rows(kernel):
        return tf.map_fn(lambda row: tf.cond(tf.norm(row) > 0.5, lambda: row / 2, lambda: row), kernel)

    with strategy.scope():
        model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, kernel_constraint=by_rows)])
        model.compile(keras.optimizers.legacy.SGD(0.1), "mse")
    return fit(model, batches(*random_data(x=(4,), y=(2,)).values()))


def loop_gradient(strategy, _):
    """A loop and its gradient, run whole on the ps, and as a part of a worker's function."""
    with tf.device(PS):
        weight = tf.Variable([0.5, 0.8])

    def descend():
        with tf.device(PS):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.scan(lambda total, row: tf.tanh(total * weight + row), tf.eye(3, 2)))
            return weight.assign_sub(0.1 * tape.gradient(loss, weight))

    with tf.device(PS):
        first = tf.function(descend)()
    return [summarize(first), summarize(coordinator_of(strategy).schedule(tf.function(descend)).fetch())]


def branch_gradient(strategy, _):
    """A worker's loop and conditional, with gradients, that read ps variables."""
    with strategy.scope():
        table, scale = tf.Variable(tf.ones([VOCABULARY, 8]) / 9), tf.Variable(1.5)
        optimizer = keras.optimizers.legacy.SGD(0.1)

    def descend():
        with tf.GradientTape() as tape:
            total = tf.zeros([8])
            for i in tf.range(3):
                row = tf.nn.embedding_lookup(table, [20 * i])[0]
                total = total * row + (tf.sin(scale * row) if i == 1 else row)
        trained = [*table.variables, scale]
        optimizer.apply_gradients(zip(tape.gradient(total, trained), trained))

    on_a_worker(strategy, descend, 2)
    return summarize_variables([table, scale])


def moving_averages(strategy, _):
    with strategy.scope():
        weight, average = tf.Variable([1.0, 2.0]), tf.train.ExponentialMovingAverage(0.9, zero_debias=False)
        average.apply([weight])
        means = keras.metrics.MeanTensor(shape=[2])

    def step():
        weight.assign(weight * 2)
        average.apply([weight])
        means.update_state(weight)

    on_a_worker(strategy, step, 3)
    return [summarize_variables([weight, average.average(weight)]), summarize(means.result())]


def tables(strategy, directory):
    def make():
        with tf.device(PS):
            return tf.train.Checkpoint(
                vectors=tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0]),
                ids=tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
            )

    first, second, words = make(), make(), tf.constant(["a", "b", "c"])
    with tf.device(PS):
        known = tf.lookup.StaticVocabularyTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([0, 1])), 3)

    def step():
        ids = known.lookup(words)
        first.vectors.insert(ids, first.vectors.lookup(ids) + 1)
        first.ids.insert(words, ids)

    on_a_worker(strategy, step, 2)
    second.restore(first.save(f"{directory}/tables")).assert_consumed()
    mapped = next(iter(tf.data.Dataset.from_tensors(words).map(known.lookup)))
    return [summarize(second.vectors.lookup(mapped)), summarize(second.ids.lookup(words))]


def queue_and_lock(strategy, _):
    with tf.device(PS):
        queue, section, count = tf.queue.FIFOQueue(5, tf.int32, []), tf.CriticalSection(), tf.Variable(0)

    def step():
        queue.enqueue(section.execute(lambda: count.assign_add(2)))

    on_a_worker(strategy, step, 3)
    return summarize(queue.dequeue_many(3))


def loaded_model(strategy, directory):
    module = tf.Module()
    module.table, module.bias = tf.Variable(tf.ones([VOCABULARY, 8])), tf.Variable(0.5)
    signature = [tf.TensorSpec([None], tf.int64)]
    module.call = tf.function(lambda ids: tf.gather(module.table, ids) + module.bias, input_signature=signature)
    tf.saved_model.save(module, directory)
    with tf.device(PS):
        loaded = tf.saved_model.load(directory)
    return [loaded.table.device, summarize(on_a_worker(strategy, lambda: loaded.call(tf.constant([1, 40], tf.int64))))]


def odd_variables(strategy, _):
    with tf.device(PS):
        whole, text = tf.Variable([1]), tf.Variable(["a"])
        waves, unseeded = tf.Variable([1 + 2j]), tf.random.Generator.from_non_deterministic_state()

    def step():
        whole.assign(whole * 3)
        text.assign(text + "b")
        waves.assign_add(waves * 1j)
        return tf.shape(unseeded.normal([2]))

    return [summarize(on_a_worker(strategy, step, 2)), summarize_variables([whole, text]), summarize(tf.abs(waves))]


def asynchronous(strategy, _):
    with tf.device(PS), tf.experimental.async_scope():
        count = tf.Variable(0.0)
        for _ in range(50):
            count.assign(count * 0.5 + 1)
    return summarize_variables([count])


if __name__ == "__main__":
    cases = (looping_constraint, loop_gradient, branch_gradient, moving_averages, tables, queue_and_lock)
    main({case.__name__: case for case in (*cases, loaded_model, odd_variables, asynchronous)})
