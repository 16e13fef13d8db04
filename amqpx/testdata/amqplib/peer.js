// Publishes one order as a Node service would, waits for it in the dead-letter
// queue, and fails unless it reads there what it sent.
'use strict';

const assert = require('node:assert/strict');
const amqp = require('amqplib');

const body = Buffer.from(JSON.stringify({ id: 'A-1', note: 'café' }));
const properties = { contentType: 'application/json', correlationId: 'c-1', timestamp: 1700000000 };
const headers = {
  small: 7,
  medium: 3000,
  large: 2 ** 40,
  ratio: 0.5,
  paid: true,
  nothing: null,
  text: 'café',
  buffer: Buffer.from([0, 255]),
  list: [1, 'two', { three: 3 }],
  at: { '!': 'timestamp', value: 1700000000 },
  price: { '!': 'decimal', value: { places: 2, digits: 1999 } },
};

async function main(url) {
  const connection = await amqp.connect(url);
  const channel = await connection.createConfirmChannel();
  // The client writes this counter as one byte.
  channel.publish('orders', 'order.created', body, { ...properties, headers: { ...headers, 'x-retry-count': 1 } });
  await channel.waitForConfirms();

  const parked = await new Promise((resolve) => channel.consume('work.failed', resolve, { noAck: true }));
  assert.deepEqual(parked.content, body);
  for (const [name, value] of Object.entries(properties)) {
    assert.deepEqual(parked.properties[name], value, name);
  }
  const added = { 'x-retry-count': 2, 'x-failure-reason': 'exhausted', 'x-original-routing-key': 'order.created' };
  for (const [name, value] of Object.entries({ ...headers, ...added })) {
    assert.deepEqual(parked.properties.headers[name], value, name);
  }
  await connection.close();
}

main(process.env.AMQP_URL).catch((err) => {
  console.error(err);
  process.exit(1);
});
