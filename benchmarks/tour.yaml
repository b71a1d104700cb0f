# Every family and task, briefly, at the default size and on data that nothing was tuned on.
name: tour
stages:
  corpus: {uses: ingest, sources: [{path: data/zh_shopping/*.gz, text: review}, data/wikitext2/*.txt.gz]}
  pieces: {uses: vocab, corpus: corpus, size: 16000}
  words: {uses: vocab, corpus: corpus, kind: word, size: 16000}
  masks: {uses: shard, corpus: corpus, vocab: pieces}
  packed: {uses: shard, corpus: corpus, vocab: pieces, nsp: false}
  orders: {uses: shard, corpus: corpus, vocab: pieces, objective: plm}
  stream: {uses: shard, corpus: corpus, vocab: pieces, objective: causal}
  both-ways: {uses: shard, corpus: corpus, vocab: words, objective: causal, direction: both}

  bert: {shards: masks, family: bert, <<: &briefly {uses: pretrain, steps: 12, batch_size: 32, log_steps: 3, validation_rows: 32}}
  modernbert: {shards: packed, family: modernbert, <<: *briefly}
  xlnet: {shards: orders, family: xlnet, <<: *briefly}
  transformer-xl: {shards: stream, family: transformer-xl, <<: *briefly}
  gpt: {shards: stream, family: gpt, <<: *briefly}
  awd-lstm: {shards: stream, family: awd-lstm, <<: *briefly}
  elmo: {shards: both-ways, family: elmo, <<: *briefly}
  fasttext: {uses: embed, corpus: corpus, vocab: words, method: fasttext, epochs: 1}

  pairs:
    uses: dataset
    task: translation
    train: {source: data/multi30k/train.de.gz, target: data/multi30k/train.en.gz}
    test: {source: data/multi30k/val.de.gz, target: data/multi30k/val.en.gz}
  joint: {uses: vocab, corpus: pairs, kind: bpe, size: 16000}
  parallel: {uses: shard, corpus: pairs, vocab: joint, objective: parallel}
  transformer: {shards: parallel, family: transformer, <<: *briefly}

  hotels: {uses: dataset, train: data/chnsenticorp/ChnSentiCorp_htl_all.csv.gz, text: review}
  similar:
    uses: dataset
    task: regression
    train: data/stsb/stsb-en-train.csv.gz
    test: data/stsb/stsb-en-dev.csv.gz
    columns: [first, second, label]
    text: [first, second]
  entities: {uses: dataset, task: tagging, train: data/wnut17/wnut17train.conll.gz, test: data/wnut17/emerging.dev.conll}
  questions: {uses: dataset, task: qa, train: data/squad2_half_dev/dev-v2.0.json.gz}

  classification: {dataset: hotels, <<: &tuning {uses: finetune, model: modernbert, steps: 12, log_steps: 3, validation_rows: 32}}
  regression: {dataset: similar, <<: *tuning}
  tagging: {dataset: entities, <<: *tuning}
  qa: {dataset: questions, <<: *tuning}

  classification-score: {uses: evaluate, model: classification, dataset: hotels}
  regression-score: {uses: evaluate, model: regression, dataset: similar}
  tagging-score: {uses: evaluate, model: tagging, dataset: entities}
  qa-score: {uses: evaluate, model: qa, dataset: questions}
  transformer-score: {uses: evaluate, model: transformer, dataset: pairs}
