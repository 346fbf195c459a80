quire_test(kv USES kv)
