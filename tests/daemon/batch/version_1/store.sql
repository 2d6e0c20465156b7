-- A store of version 1, with one ended batch and one half done. Every later release must open it, so never edit it.
-- Its files expire in 2100.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        input_file_id TEXT NOT NULL,
        ended_at INTEGER,
        state TEXT NOT NULL
    );
INSERT INTO "batches" VALUES('batch_18f46c6cd8f61dc021f60fa7','file-18f46c6cd6ec060cdd9f46bb',1798181366,'{"id":"batch_18f46c6cd8f61dc021f60fa7","endpoint":"/v1/chat/completions","input_file_id":"file-18f46c6cd6ec060cdd9f46bb","filename":"input.jsonl","created_at":1798181365,"expires_at":1798267765.979933,"saved_at":1798181366.0088296,"metadata":null,"keep_output_seconds":2592000,"status":"completed","entered_at":{"in_progress":1798181365,"completed":1798181366},"model":"up/m","flaws":[],"total":3,"completed":2,"failed":1,"input_tokens":6,"output_tokens":2,"cached_tokens":0,"reasoning_tokens":0,"output_bytes":594,"error_bytes":183,"output_file_id":"file-18f46c6cdab15a38bd3f5e3a","error_file_id":"file-18f46c6cdab23b405a747dca"}');
INSERT INTO "batches" VALUES('batch_18f46c6cdd13a432dac6f2b9','file-18f46c6cd6ec060cdd9f46bb',NULL,'{"id":"batch_18f46c6cdd13a432dac6f2b9","endpoint":"/v1/chat/completions","input_file_id":"file-18f46c6cd6ec060cdd9f46bb","filename":"input.jsonl","created_at":1798181366,"expires_at":1798267766.0489767,"saved_at":1798181366.1027005,"metadata":{"owner":"night shift"},"keep_output_seconds":2592000,"status":"in_progress","entered_at":{"in_progress":1798181366},"model":"up/m","flaws":[],"total":3,"completed":2,"failed":0,"input_tokens":6,"output_tokens":2,"cached_tokens":0,"reasoning_tokens":0,"output_bytes":594,"error_bytes":0,"output_file_id":null,"error_file_id":null}');
CREATE TABLE files (
        id TEXT PRIMARY KEY,
        filename TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER NOT NULL,
        batch_id TEXT,
        holds_errors INTEGER NOT NULL
    );
INSERT INTO "files" VALUES('file-18f46c6cd6ec060cdd9f46bb','input.jsonl',612,1798181365,4102444800,NULL,0);
INSERT INTO "files" VALUES('file-18f46c6cdab15a38bd3f5e3a','batch_18f46c6cd8f61dc021f60fa7_output.jsonl',594,1798181366,4102444800,'batch_18f46c6cd8f61dc021f60fa7',0);
INSERT INTO "files" VALUES('file-18f46c6cdab23b405a747dca','batch_18f46c6cd8f61dc021f60fa7_error.jsonl',183,1798181366,4102444800,'batch_18f46c6cd8f61dc021f60fa7',1);
CREATE TABLE results (
        batch_id TEXT NOT NULL,
        line INTEGER NOT NULL,
        is_error INTEGER NOT NULL,
        record BLOB NOT NULL,
        PRIMARY KEY (batch_id, line)
    );
INSERT INTO "results" VALUES('batch_18f46c6cd8f61dc021f60fa7',1,0,CAST('{"id":"batch_req_3b25162acab4c9b39457","custom_id":"id-0","response":{"status_code":200,"request_id":"req_3b25162acab4c9b39457","body":{"choices":[{"index":0,"message":{"role":"assistant","content":"id-0"},"finish_reason":"stop"}],"usage":{"prompt_tokens":3,"completion_tokens":1}}},"error":null}' || char(10) AS BLOB));
INSERT INTO "results" VALUES('batch_18f46c6cd8f61dc021f60fa7',2,1,CAST('{"id":"batch_req_387bb4e21abc802a44d0","custom_id":"id-1","response":{"status_code":400,"request_id":"req_387bb4e21abc802a44d0","body":{"error":{"message":"too long"}}},"error":null}' || char(10) AS BLOB));
INSERT INTO "results" VALUES('batch_18f46c6cd8f61dc021f60fa7',3,0,CAST('{"id":"batch_req_e2c2a7730668f38dfb91","custom_id":"id-2","response":{"status_code":200,"request_id":"req_e2c2a7730668f38dfb91","body":{"choices":[{"index":0,"message":{"role":"assistant","content":"id-2"},"finish_reason":"stop"}],"usage":{"prompt_tokens":3,"completion_tokens":1}}},"error":null}' || char(10) AS BLOB));
INSERT INTO "results" VALUES('batch_18f46c6cdd13a432dac6f2b9',1,0,CAST('{"id":"batch_req_ba5afcb06ae018de6601","custom_id":"id-0","response":{"status_code":200,"request_id":"req_ba5afcb06ae018de6601","body":{"choices":[{"index":0,"message":{"role":"assistant","content":"id-0"},"finish_reason":"stop"}],"usage":{"prompt_tokens":3,"completion_tokens":1}}},"error":null}' || char(10) AS BLOB));
INSERT INTO "results" VALUES('batch_18f46c6cdd13a432dac6f2b9',3,0,CAST('{"id":"batch_req_bc1b0009fadd821570d7","custom_id":"id-2","response":{"status_code":200,"request_id":"req_bc1b0009fadd821570d7","body":{"choices":[{"index":0,"message":{"role":"assistant","content":"id-2"},"finish_reason":"stop"}],"usage":{"prompt_tokens":3,"completion_tokens":1}}},"error":null}' || char(10) AS BLOB));
CREATE INDEX batches_by_end ON batches (ended_at);
COMMIT;
